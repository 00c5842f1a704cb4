"""vLLM's load generator, as it is, against the gateway."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemon import environment, run_daemon
from tests.integration.vllm_plugin_support import PRIVATE
from tests.stepring.gateway.support import NAME, Model, run_gateway


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = Model(tmp_path_factory.mktemp("chat")).folder
    with (
        run_daemon(folder, model_name=NAME, backend="torch", kv_blocks=256) as daemon,
        run_gateway([daemon.address]) as api,
    ):
        yield folder, api


@pytest.mark.parametrize(
    ("backend", "endpoint"), [("vllm", "completions"), ("openai-chat", "chat/completions")]
)
def test_vllm_bench_serve(served, backend, endpoint, tmp_path):
    folder, api = served
    command = [Path(sys.executable).with_name("vllm"), "bench", "serve", "--backend", backend]
    command += ["--base-url", f"http://{api.address}", "--endpoint", f"/v1/{endpoint}"]
    command += ["--model", NAME, "--tokenizer", folder, "--dataset-name", "random"]
    command += ["--num-prompts", "12", "--random-input-len", "40", "--random-output-len", "10"]
    command += ["--save-result", "--result-filename", tmp_path / "result.json"]
    subprocess.run(command, env=environment(HF_HUB_OFFLINE="1", **PRIVATE), check=True, timeout=280)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (12, 0, 120)
