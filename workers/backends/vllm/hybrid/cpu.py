"""Picks the kernels for linear attention on a cpu."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d


def install() -> None:
    """Before vLLM's config is made."""
    # vLLM's AMX kernels take no prompt in chunks, and its others do.
    torch.cpu._is_amx_tile_supported = lambda: False
    # Where oneDNN has no bfloat16, torch's convolution makes a call for each channel.
    causal_conv1d.F = SimpleNamespace(conv1d=_by_channel, silu=F.silu)


def _by_channel(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, *, padding: int, groups: int
) -> Tensor:
    assert (padding, groups) == (0, len(weight))
    taps, wide = weight.float().unbind(-1), inputs.float()
    length = inputs.shape[-1] - len(taps) + 1
    total = wide[..., :length] * taps[0]
    for offset, tap in enumerate(taps[1:], 1):
        total.addcmul_(wide[..., offset : offset + length], tap)
    return (total if bias is None else total + bias[:, None]).to(inputs.dtype)
