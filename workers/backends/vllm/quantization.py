"""What a model's small files say of its quantization. vLLM is not imported."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm import options
from workers.errors import ConfigError

# ModelSlim, Ascend's quantizer, leaves config.json as it is and gives each tensor's type here.
DESCRIPTION = "quant_model_description.json"
_STATIC_TYPES = ("W8A8", "W8A8_MIX")


def is_quantized(spec: Spec) -> bool:
    config = json.loads(spec.model_config)
    return bool(config.get("quantization_config") or options.chosen(spec).get("quantization"))


def has_16_bit_inputs(config: dict[str, Any]) -> bool:
    """Whether only the weights are quantized. The kernels for those take no float32."""
    match config.get("quantization_config"):
        case {"config_groups": dict(groups)}:
            schemes = (each for each in groups.values() if isinstance(each, dict))
            return any(not each.get("input_activations") for each in schemes)
        case {"quant_method": _}:
            return True
    return False


def modelslim_problems(spec: Spec) -> Iterator[str]:
    """Also for the torch backend, which has no other way to tell such a checkpoint."""
    folder = Path(spec.model_dir)
    found = sorted(file.name for file in folder.glob("quant_model_description*.json"))
    if not found:
        return
    config = json.loads(spec.model_config)
    if spec.device != "npu" or spec.backend == "torch":
        yield (
            f"{folder} has {found[0]}, so ModelSlim has quantized it, and only vllm-ascend runs "
            "that. Use --backend vllm --device npu, or the model's plain weights"
        )
    elif DESCRIPTION not in found:
        if not config.get("quantization_config"):  # where some have a copy
            yield (
                f"{folder} has {found[0]}, as ModelSlim writes it for MindIE, and vllm-ascend "
                f"reads only {DESCRIPTION}. Have ModelSlim save the model as ascendV1"
            )
    else:
        is_static = any(kind in _STATIC_TYPES for kind in description(folder).values())
        stored = config.get("dtype")
        # vLLM would convert the numbers without a word.
        if is_static and stored in ("float16", "bfloat16") and stored != spec.dtype:
            yield (
                f"ModelSlim has stored this model's W8A8 scales in the form for {stored}, which "
                f"means other numbers in {spec.dtype}. Use --dtype {stored}"
            )


def description(folder: Path) -> dict[str, Any]:
    file = folder / DESCRIPTION
    try:
        content = json.loads(file.read_text())  # as vllm-ascend reads it
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file} cannot be read ({error}): download the model again") from None
    if not (isinstance(content, dict) and content):
        raise ConfigError(f"{file} gives no tensor's type: download the model again")
    return content
