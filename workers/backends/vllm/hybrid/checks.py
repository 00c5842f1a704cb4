"""What a hybrid model asks of a spec and of vLLM's options. vLLM is not imported."""

import json
from collections.abc import Iterator
from typing import Any

from stepring.v1.worker_pb2 import Spec

_MODEL_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_WHY = "its linear attention keeps a state for each sequence, which"


def is_hybrid(config: dict[str, Any]) -> bool:
    """Of the families that stepring serves. `config` is the spec's model_config."""
    return config.get("model_type") in _MODEL_TYPES


def problems(spec: Spec, config: dict[str, Any], options: dict[str, Any]) -> Iterator[str]:
    """Once the spec has a dtype. `options` are the user's."""
    if not is_hybrid(config):
        return
    for is_set, setting, why in (
        (spec.swap_bytes, "--swap-gib", "is not swapped. Use --swap-gib 0"),
        (
            spec.role in ("prefill", "decode"),
            f"--role {spec.role}",
            "is not transferred. Use --role standard",
        ),
        (
            spec.speculation.draft_tokens,
            f"--speculate {spec.speculation.method}",
            "cannot go back behind a rejected draft. Use --speculate off",
        ),
    ):
        if is_set:
            yield f"this hybrid model cannot run with {setting}: {_WHY} {why}"
    if spec.max_loras:
        yield "this hybrid model cannot run with --max-loras: stepring reads no adapters for it"
    heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    if any(count % spec.tp for count in heads):
        yield (
            f"vLLM cannot split the {heads[0]} key heads and {heads[1]} value heads of linear "
            f"attention evenly for --tp {spec.tp}. Use a --tp that divides both"
        )
    if spec.dtype == "float32" or (spec.device, spec.dtype) == ("cpu", "float16"):
        yield f"linear attention on {spec.device} takes no {spec.dtype}. Use --dtype bfloat16"
    if spec.device == "cpu" and options.get("mamba_ssm_cache_dtype", "float32") != "float32":
        yield "--backend-options: vLLM on cpu takes only float32 for 'mamba_ssm_cache_dtype'"


def engine_args(spec: Spec) -> dict[str, Any]:
    if not is_hybrid(json.loads(spec.model_config)):
        return {}
    # vLLM would otherwise keep a state for each block. And to measure its graphs, it makes a small
    # cache in its own way.
    args = {"enable_prefix_caching": False, "disable_hybrid_kv_cache_manager": False}
    return args | ({"mamba_ssm_cache_dtype": "float32"} if spec.device == "cpu" else {})
