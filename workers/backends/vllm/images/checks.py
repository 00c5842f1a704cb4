"""Decides whether a daemon takes images, and tells vLLM so."""

import json
from pathlib import Path
from typing import Any

from stepring._shared import image_limits
from stepring.v1.worker_pb2 import Findings, Spec

DEFAULT_MAX_IMAGES = 16
# Any other model's vision tower is loaded only on request: its start may need more than text does.
FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    *("idefics3", "smolvlm"),
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_LANGUAGE_MODELS = {"qwen3_vl": "Qwen3ForCausalLM", "qwen3_vl_moe": "Qwen3MoeForCausalLM"}
_OTHER_MEDIA = ("video", "audio")


def check(findings: Findings) -> None:
    spec, limits = findings.spec, findings.spec.limits
    spec.no_images = _obstacle(spec)
    if not spec.no_images:
        limits.max_images = spec.max_images or DEFAULT_MAX_IMAGES
        limits.max_image_bytes = image_limits.MAX_IMAGE_BYTES
        limits.max_image_pixels = image_limits.MAX_IMAGE_PIXELS
        limits.image_cache_bytes = image_limits.IMAGE_CACHE_BYTES


def engine_args(spec: Spec, args: dict[str, Any]) -> dict[str, Any]:
    """`args` has the user's."""
    if not spec.limits.max_images:
        return _for_stages(spec, args)
    return _for_stages(spec, args) | {
        "skip_tokenizer_init": False,  # a processor spells an image's tokens as text
        "language_model_only": False,
        "limit_mm_per_prompt": {"image": spec.limits.max_images} | dict.fromkeys(_OTHER_MEDIA, 0),
        "mm_processor_cache_gb": 0,
    }


def _for_stages(spec: Spec, args: dict[str, Any]) -> dict[str, Any]:
    """vLLM asks whether the language model's architecture can be split, and these name none."""
    name = spec.pp > 1 and _LANGUAGE_MODELS.get(json.loads(spec.model_config).get("model_type"))
    if not name:
        return {}
    overrides = args.get("hf_overrides") or {}
    text = {"architectures": [name]} | overrides.get("text_config", {})
    return {"hf_overrides": overrides | {"text_config": text}}


def _obstacle(spec: Spec) -> str:
    config = json.loads(spec.model_config)
    if spec.HasField("max_images") and not spec.max_images:
        return "it was started with --max-images 0"
    if not spec.max_images and config.get("model_type") not in FAMILIES:
        if "vision_config" not in config:
            return "the model has no vision tower"
        return "a model of this family takes them only with --max-images"
    if not any(Path(spec.model_dir, name).is_file() for name in PROCESSOR_FILES):
        return f"the model has no {' or '.join(PROCESSOR_FILES)}"
    return ""
