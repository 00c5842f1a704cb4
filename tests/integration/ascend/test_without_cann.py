"""The real torch_npu and vllm-ascend are installed here, and cannot load: there is no CANN."""

import json
import subprocess
import sys

import pytest

from tests.daemon import EXEC, cli, environment, run_daemon
from tests.reference import Reference

# No double, and torch left to load torch_npu by itself, as on a user's machine.
REAL = {"PYTHONPATH": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


def python(code):
    env = environment(PYTHONPATH="")
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_transformers_stumbles_over_torch_npu_unless_it_is_hidden():
    code = "from transformers import LlamaForCausalLM"
    assert "torch_npu/__init__.py" in python(code).stderr
    hidden = python(f"from workers.platform import ascend; ascend.hide(); {code}")
    assert hidden.returncode == 0, hidden.stderr


def test_loading_is_a_config_error():
    code = "from workers.platform import ascend; ascend.load()"
    last_line = python(code).stderr.splitlines()[-1]
    assert last_line.startswith("workers.errors.ConfigError: torch_npu does not load: ")


def test_check_names_all_that_this_environment_lacks(tiny_llama, tmp_path):
    address = f"unix:{tmp_path}/socket"
    flags = ["--model", tiny_llama, "--device", "npu", "--listen", address, "--json"]
    result = cli("check", *flags, env=REAL, command=EXEC)
    assert result.returncode == 78
    driver, cann, torch, nnal = json.loads(result.stdout)["problems"]
    assert "no Ascend driver" in driver
    assert "CANN is not set up" in cann
    assert "torch_npu 2.10.0.post4 is built for torch 2.10.0, but torch is 2.11.0" in torch
    assert "NNAL" in nnal


@pytest.mark.usefixtures("double")  # for the reference
@pytest.mark.parametrize("backend", ["torch", "vllm"])
def test_the_cpu_works_all_the_same(tiny_llama, tmp_path, backend):
    # With an empty cache, vLLM inspects the model in a subprocess.
    env = REAL | {"VLLM_CACHE_ROOT": str(tmp_path)}
    prompt = [1, 2, 3]
    settings = {"device": "cpu", "backend": backend, "kv_blocks": 64}
    with run_daemon(tiny_llama, command=EXEC, env=env, **settings) as daemon:
        flags = ["--input", "-", "--max-tokens", 8, "--json"]
        line = json.dumps({"prompt_token_ids": prompt})
        result = daemon.cli("generate", *flags, input=line, env=REAL, command=EXEC)
    output = json.loads(result.stdout)
    assert len(output["token_ids"]) == 8
    Reference(tiny_llama).assert_greedy(prompt, output["token_ids"])
