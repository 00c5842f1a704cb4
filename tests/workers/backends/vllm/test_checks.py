"""When vLLM is the default on cuda, and which of its compilers it may use. It is not imported."""

import json
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec

import pytest
import torch

from stepring.v1.executor_pb2 import Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from tests.resolved import model_fields
from workers.backends import registry
from workers.backends.vllm import checks, environment
from workers.engine.sampling_checks import check_sampling
from workers.errors import Refusal
from workers.platform import ascend


@pytest.fixture
def choose(tmp_path, tiny_llama, monkeypatch):
    def run(vllm="0.23.0", pin=torch.__version__, capability=(9, 0), path=None, **settings):
        if vllm:
            (info := tmp_path / f"vllm-{vllm}.dist-info").mkdir()
            fields = f"Name: vllm\nVersion: {vllm}\nRequires-Dist: torch=={pin}\n"
            (info / "METADATA").write_text(fields)
            monkeypatch.syspath_prepend(tmp_path)
        if path:
            monkeypatch.setattr(os, "environ", {"PATH": path})
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        usual = {"device": "cuda", "device_ids": [0], "tp": 1, **model_fields(tiny_llama)}
        findings = Findings(spec=Spec(**usual | settings))
        registry.choose(findings)
        assert not findings.problems
        assert findings.spec.dtype == settings.get("dtype", ""), "that is the backend's to choose"
        return findings.spec.backend, "".join(findings.notes)

    return run


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        ({}, "vllm"),
        ({"vllm": "0.23.1+cu129", "tp": 2, "max_loras": 2}, "vllm"),
        ({"capability": (7, 5), "dtype": "float16"}, "vllm"),
        ({"backend": "vllm", "vllm": "0.24.0"}, "vllm"),  # whose check then refuses it
        ({"backend": "torch"}, "torch"),
        ({"vllm": None}, "torch"),
        ({"device": "cpu", "vllm": "0.23.0+cpu"}, "torch"),
        ({"split": {"is_edge": True}}, "torch"),
    ],
)
def test_the_choice_of_backend(choose, case, backend):
    assert choose(**case) == (backend, "")


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ({"vllm": "0.24.0"}, "vLLM 0.24.0 is untested"),
        ({"vllm": "0.23.0+cpu"}, "not built for cuda"),
        ({"pin": "2.1.0"}, "built for torch 2.1.0"),
        ({"path": "/nowhere"}, "need gcc or clang"),
        ({"capability": (7, 5)}, "bfloat16 only from"),
        ({"cp": 2}, "cannot run --cp 2"),
        ({"tp": 2, "sp": 2}, "cannot run --sp 2"),
        ({"tp": 3}, "among 3 ranks"),
        ({"tp": 2, "dp": 2, "ep": 2, "etp": 2}, "cannot combine --ep 2"),
    ],
)
def test_what_vllm_cannot_start_stays_on_torch_and_says_why(choose, case, why):
    backend, note = choose(**case)
    assert backend == "torch"
    assert why in note


@pytest.mark.parametrize(
    ("files", "variables", "flashinfer", "deep_gemm"),
    [
        ([], {}, False, False),
        (["site/flashinfer_jit_cache.py"], {}, True, False),
        (["bin/nvcc"], {}, True, True),
        (["usual/bin/nvcc"], {}, True, True),
        (["own/bin/nvcc"], {"CUDA_HOME": "own"}, True, True),
        (["usual/bin/nvcc"], {"CUDA_HOME": "own"}, False, False),
    ],
)
def test_vllm_is_offered_only_kernels_that_can_be_built(
    tmp_path, monkeypatch, files, variables, flashinfer, deep_gemm
):
    for name in ("site/flashinfer.py", "scripts/ninja", *files):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "bin")} | variables)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / name))
    monkeypatch.setattr(environment, "USUAL_TOOLKIT", "usual")
    monkeypatch.setattr(ascend, "hide", lambda: None)
    try:
        environment.prepare("cuda")
        assert bool(find_spec("flashinfer")) == flashinfer
    finally:
        sys.modules.pop("flashinfer", None)
    assert os.environ["VLLM_USE_FLASHINFER_SAMPLER"] == "0"
    assert (os.environ.get("VLLM_USE_DEEP_GEMM") != "0") == deep_gemm
    assert shutil.which("ninja")


def test_an_lm_head_that_dp_groups_share_gives_no_further_logits(tiny_llama):
    def check(ranks):
        shared = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": ranks}}
        spec = Spec(device="npu", tp=1, speculation={"method": "ngram"}, **model_fields(tiny_llama))
        spec.vocab_size, spec.backend_options = 512, json.dumps({"additional_config": shared})
        checks.check(findings := Findings(spec=spec))
        return findings.spec, "--speculate ngram cannot run" in " ".join(findings.problems)

    (alone, refused_alone), (shared, refused_shared) = check(0), check(2)
    assert (refused_alone, refused_shared) == (False, True)
    check_sampling(Sampling(prompt_logprobs=0), alone)
    check_sampling(Sampling(logprobs=0), shared)
    with pytest.raises(Refusal, match=r"prompt_logprobs: .* lmhead_tensor_parallel_size"):
        check_sampling(Sampling(prompt_logprobs=0), shared)
