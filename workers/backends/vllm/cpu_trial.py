"""Runs one quantized layer of each kind on the cpu.

vLLM picks a kernel without asking whether the library for this processor has it, and would fail
only in its first pass.
"""

import platform
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from workers.backends.vllm.failures import summary
from workers.backends.vllm.kept.walk import Walk
from workers.errors import ConfigError

# What vLLM needs to load a library that has the kernel.
INSTRUCTIONS = {
    "cpu_gemm_wna16": "AVX-512",
    "convert_weight_packed": "AVX512-BF16",
    "fused_experts_cpu": "AVX512-BF16",
}
_KERNELS_OF_EXPERTS = {
    "CPUExpertsFp8": "fused_experts_cpu",
    "CPUExpertsMxfp4": "fused_experts_cpu",
    "CPUExpertsInt4": "dynamic_4bit_int_moe",
}
_SATURATES = (
    "this processor lacks VNNI, so vLLM's int8 kernel clips large sums, and W8A8 is less exact "
    "here than on others"
)
# The second is for a kernel of which the build has only the name.
_ABSENT = re.compile(r"'_OpNamespace' .* no attribute '(\w+)'|_C::(\w+)\(\) expected at most 0")


def try_kernels(model: nn.Module, quantization: str, dtype: torch.dtype) -> list[str]:
    """Gives notes. `model` has no weights, and the layers that are tried get memory."""
    has_int8 = False
    for name, layer in _one_of_each_kind(model):
        try:
            if isinstance(layer, FusedMoE):
                _look_for_kernel(layer)
            else:
                _run(layer, dtype)
                has_int8 |= bool(Walk(layer).handlers)
        except Exception as error:
            raise ConfigError(
                f"vLLM cannot run {name} as {quantization} has quantized it: {_why(error)}"
            ) from error
    return [_SATURATES] if has_int8 and _int8_saturates() else []


def _one_of_each_kind(model: nn.Module) -> Iterator[tuple[str, Any]]:
    kinds = set()
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | FusedMoE):
            method, scheme = type(layer.quant_method), getattr(layer, "scheme", None)
            forms = tuple((key, it.dtype) for key, it in layer.named_parameters(recurse=False))
            if "Unquantized" not in method.__name__ and (method, type(scheme), forms) not in kinds:
                kinds.add((method, type(scheme), forms))
                yield name, layer


def _run(layer: Any, dtype: torch.dtype) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
        setattr(layer, name, real := materialize_meta_tensor(parameter))
        real.data.fill_(real.is_floating_point())
    inputs = getattr(layer, "input_size_per_partition", layer.input_size)
    layer.quant_method.process_weights_after_loading(layer)
    layer.quant_method.apply(layer, torch.ones(2, inputs, dtype=dtype))


def _int8_saturates() -> bool:
    largest, one = torch.full((32, 32), 127, dtype=torch.int8), torch.ones(1)
    handler = ops.create_onednn_scaled_mm(largest.t(), one, torch.float32, False, False, 1)
    ops.onednn_scaled_mm(handler, largest, sums := torch.empty(32, 32), one, None, None, None)
    return bool(sums[0, 0] != 32 * 127 * 127)


def _look_for_kernel(layer: Any) -> None:
    """A layer of experts can be gigabytes, too much to try."""
    experts = getattr(layer.quant_method, "experts_cls", None)
    if not (kernel := _KERNELS_OF_EXPERTS.get(getattr(experts, "__name__", ""))):
        raise NotImplementedError("it has no cpu kernel for such experts")
    if kernel == "dynamic_4bit_int_moe" and platform.machine() != "aarch64":
        raise NotImplementedError(f"its kernel {kernel} needs an Arm processor")
    getattr(torch.ops._C, kernel)


def _why(error: Exception) -> str:
    if not (absent := _ABSENT.search(str(error))):
        return f"{summary(error)}. Use another checkpoint, --dtype or --device"
    if instructions := INSTRUCTIONS.get(kernel := absent[1] or absent[2]):
        return (
            f"its kernel {kernel} needs {instructions}, which this processor lacks. Use a W8A8 "
            "or W4A8 checkpoint, or another machine"
        )
    return f"its build for the cpu has no kernel {kernel}. Use another checkpoint or --device"
