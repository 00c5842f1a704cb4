"""Where vLLM can run a model with multi-head latent attention, as DeepSeek's have, and rightly."""

import os
from collections.abc import Iterator
from typing import Any

from stepring.v1.worker_pb2 import Spec

# The model types to which vLLM gives MLA. The first can do without it, on whole keys and values.
ALSO_PLAIN = ("AXK1", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2", "pangu_ultra_moe")
ONLY_LATENT = ("bailing_hybrid", "deepseek_v32", "glm_moe_dsa", "kimi_linear", "longcat_flash")
_ASCEND_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_V3_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def runs_on_ascend(device: str, config: dict[str, Any]) -> bool:
    """Whether the model gets vllm-ascend's MLA kernels."""
    return device == "npu" and _has_latent(config) and os.environ.get("VLLM_MLA_DISABLE") != "1"


def problems(spec: Spec, config: dict[str, Any]) -> Iterator[str]:
    """`config` is the spec's model_config."""
    if not _has_latent(config):
        return
    text = _text_config(config)
    if spec.device == "cpu" and (text["model_type"] in ONLY_LATENT or "index_topk" in text):
        yield (
            f"vLLM on cpu has no latent or sparse attention, and cannot run {text['model_type']} "
            "without it. Use --device cuda or npu"
        )
    if runs_on_ascend(spec.device, config):
        yield from _ascend_problems(spec.dtype, text)
    if text.get("rope_interleave") is False:
        yield "vLLM ignores the model's rope_interleave: false, and would give wrong tokens"
    if text["model_type"] == "deepseek_v3" and not _V3_ROUTING.keys() <= text.keys():
        entries = ", ".join(f'"{name}": "{value}"' for name, value in _V3_ROUTING.items())
        yield (
            "vLLM would route tokens to experts as for DeepSeek V2, since config.json leaves out "
            f"what transformers takes for granted. Add {entries} to it"
        )


def _ascend_problems(dtype: str, text: dict[str, Any]) -> Iterator[str]:
    if dtype == "float16":
        # It turns a prompt's queries into bfloat16, but not the keys of its earlier chunks.
        yield "vllm-ascend's MLA cannot read a cached prefix in float16. Use --dtype bfloat16"
    for name, size in _ASCEND_SIZES.items():
        if text.get(name) != size:
            yield (
                f"Ascend's MLA kernels take only a {name} of {size}, and this model's is "
                f"{text.get(name)}"
            )


def _has_latent(config: dict[str, Any]) -> bool:
    text = _text_config(config)
    return text.get("model_type") in ALSO_PLAIN + ONLY_LATENT and bool(text.get("kv_lora_rank"))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config
