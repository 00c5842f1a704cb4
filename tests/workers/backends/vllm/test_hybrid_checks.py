"""The settings that a hybrid model is refused with, from its config alone."""

import json

import pytest

from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.vllm import checks

CONFIG = {"model_type": "qwen3_5", "linear_num_key_heads": 2, "linear_num_value_heads": 4}


def check(**settings):
    usual = {"device": "cpu", "tp": 1, "role": "standard", "model_config": json.dumps(CONFIG)}
    checks.check(findings := Findings(spec=Spec(**usual | settings)))
    return findings.spec, [each for each in findings.problems if "not installed" not in each]


def test_the_defaults_pass():
    spec, problems = check()
    assert (spec.dtype, problems) == ("bfloat16", [])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"swap_bytes": 1}, "--swap-gib"),
        ({"role": "prefill"}, "--role prefill"),
        ({"role": "decode"}, "--role decode"),
        ({"speculation": {"method": "mtp", "draft_tokens": 1}}, "--speculate mtp"),
        ({"max_loras": 1}, "--max-loras"),
        ({"tp": 4}, "--tp 4"),
        ({"dtype": "float16"}, "no float16"),
        ({"dtype": "float32", "device": "cuda"}, "no float32"),
        ({"backend_options": '{"mamba_ssm_cache_dtype": "auto"}'}, "mamba_ssm_cache_dtype"),
    ],
)
def test_what_cannot_work_is_named(settings, named):
    [problem] = check(**settings)[1]
    assert named in problem
