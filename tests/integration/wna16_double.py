"""Stands for AVX-512, without which vLLM has no kernel for GPTQ, AWQ and W4A16 on a cpu.

Importing it defines that kernel where the real one is missing.
"""

import torch
from vllm.platforms import current_platform

SCHEMA = (
    "cpu_gemm_wna16(Tensor input, Tensor q_weight, Tensor(a2!) output, Tensor scales, "
    "Tensor? zeros, Tensor? g_idx, Tensor? bias, SymInt pack_factor, str isa_hint) -> ()"
)


def _unpacked(packed):
    return (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)


def _multiply(input, q_weight, output, scales, zeros, g_idx, bias, pack_factor, isa_hint):
    """Each row of `q_weight` has 16 outputs of every input."""
    assert input.dtype == scales.dtype != torch.float32
    inputs = input.shape[1]
    values = _unpacked(q_weight).unflatten(1, (inputs, 16)).transpose(0, 1).flatten(1)
    groups = torch.arange(inputs) * len(scales) // inputs if g_idx is None else g_idx
    weights = (values - (8 if zeros is None else _unpacked(zeros)[groups])) * scales[groups].float()
    output.copy_(input.float() @ weights + (0 if bias is None else bias))


current_platform.import_kernels()
if not hasattr(torch.ops._C, "cpu_gemm_wna16"):
    _library = torch.library.Library("_C", "FRAGMENT")
    _library.impl(_library.define(SCHEMA), _multiply, "CPU")
