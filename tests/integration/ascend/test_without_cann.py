"""The real torch_npu and vllm-ascend are installed here, and cannot load: there is no CANN."""

import os
import subprocess
import sys

import pytest

from tests.integration.ascend.emulated import DOUBLE


def python(code, *arguments, **variables):
    environment = os.environ | variables
    if environment.get("PYTHONPATH") == str(DOUBLE):
        del environment["PYTHONPATH"]
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)


def test_transformers_stumbles_over_torch_npu_unless_it_is_hidden():
    code = "from transformers import LlamaForCausalLM"
    assert "torch_npu/__init__.py" in python(code).stderr
    hidden = python(f"from workers import ascend; ascend.hide(); {code}")
    assert hidden.returncode == 0, hidden.stderr


def test_loading_is_a_config_error():
    last_line = python("from workers import ascend; ascend.load()").stderr.splitlines()[-1]
    assert last_line.startswith("workers.errors.ConfigError: torch_npu does not load: ")


CHECK = """
from stepring.v1.worker_pb2 import Findings, Spec
from workers import device
findings = Findings(spec=Spec(device="npu", tp=1, device_ids=[0]))
device.check(findings)
print(*findings.problems, sep="\\n")
"""


def test_check_names_all_that_this_environment_lacks():
    driver, cann, torch, nnal = python(CHECK).stdout.splitlines()
    assert "no Ascend driver" in driver
    assert "CANN is not set up" in cann
    assert "torch_npu 2.10.0.post4 is built for torch 2.10.0, but torch is 2.11.0" in torch
    assert "NNAL" in nnal


GENERATE = """
import sys
from tests.integration.ascend.emulated import checked, generate, sequence, start
from workers.backends.base import Placement
model_dir, name = sys.argv[1:]
spec = checked(model_dir, device="cpu", backend=name, backend_options="").spec
backend, _ = start(spec, Placement(0, 1, 0, 1, 0))
print(*generate(backend, [sequence(1, [1, 2, 3], [0])], 8)[0])
"""


@pytest.mark.usefixtures("double")  # for the reference
@pytest.mark.parametrize("backend", ["torch", "vllm"])
def test_the_cpu_works_all_the_same(model_dir, tmp_path, backend):
    from tests.reference import Reference

    # With an empty cache, vLLM inspects the model in a subprocess.
    result = python(GENERATE, model_dir, backend, VLLM_CACHE_ROOT=str(tmp_path))
    assert result.returncode == 0, result.stderr
    output = [int(token) for token in result.stdout.splitlines()[-1].split()]
    assert len(output) == 8
    Reference(model_dir).assert_greedy([1, 2, 3], output)
