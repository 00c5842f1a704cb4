"""What a check says of a model with latent attention, and of KV that cannot be moved."""

import json

import pytest

from stepring.v1.worker_pb2 import Findings, Spec
from tests.integration.deepseek import CONFIG
from workers.backends.vllm import checks, options


def check(device, without="", config=(), **settings):
    config = {key: value for key, value in (CONFIG | dict(config)).items() if key != without}
    spec = Spec(device=device, tp=1, model_config=json.dumps(config), **settings)
    checks.check(findings := Findings(spec=spec))
    installation = checks.installation_problem(device)
    return findings.spec, [each for each in findings.problems if each != installation]


@pytest.mark.parametrize(
    ("device", "case", "why"),
    [
        ("cpu", {"config": {"index_topk": 2048}}, "no latent or sparse attention"),
        ("cpu", {"config": {"model_type": "longcat_flash"}}, "cannot run longcat_flash"),
        ("npu", {"dtype": "float16"}, "Use --dtype bfloat16"),
        ("npu", {"config": {"kv_lora_rank": 256}}, "kv_lora_rank of 512, and this model's is 256"),
        ("cuda", {"config": {"rope_interleave": False}}, "ignores the model's rope_interleave"),
        ("cuda", {"without": "scoring_func"}, 'Add "scoring_func": "sigmoid"'),
    ],
)
def test_what_vllm_cannot_run_or_would_run_wrongly_is_refused(device, case, why):
    assert check(device)[1] == []
    [problem] = check(device, **case)[1]
    assert why in problem


@pytest.mark.parametrize(("device", "dtype"), [("npu", "bfloat16"), ("cuda", "float16")])
def test_a_float16_checkpoint_gets_the_dtype_that_the_kernels_take(device, dtype):
    spec, problems = check(device, config={"dtype": "float16"})
    assert (spec.dtype, problems) == (dtype, [])


@pytest.mark.parametrize(("role", "is_refused"), [("standard", False), ("decode", True)])
def test_scales_that_each_worker_calculates_are_refused_for_a_transfer(role, is_refused):
    chosen = json.dumps({"calculate_kv_scales": True})
    _, problems = check("cuda", role=role, backend_options=chosen)
    assert any("calculate_kv_scales" in each for each in problems) == is_refused


def test_a_latent_in_nz_is_refused():
    chosen = {"additional_config": {"enable_kv_nz": True}}
    [problem] = options.problems(chosen, ["additional_config"])
    assert "enable_kv_nz" in problem
