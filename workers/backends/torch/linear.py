"""Matrix products and the operations between them: a cpu kernel, or else its fallback in torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from workers import kernels


class Linear:
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        packed_from: Sequence[int] = (),
    ) -> None:
        """`dtype` is the model's. `packed_from` is the shape that a packed weight had before."""
        self._product: Callable[[Tensor], Tensor]
        dtype = dtype or weight.dtype
        if kernels.supports(weight.device, dtype):
            packed = weight if packed_from else kernels.pack(weight)
            self._product = kernels.Matrix(packed, packed_from or weight.shape, bias, dtype)
        else:
            self._product = partial(functional.linear, weight=weight, bias=bias)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._product(rows)


def norm(rows: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    if kernels.accepts(rows):
        return kernels.norm(rows, gain, epsilon)
    return torch.rms_norm(rows, gain.shape, gain, epsilon)


def norm_heads(heads: Tensor, gains: Tensor, epsilon: float) -> None:
    """In place, on (tokens, heads, size), with a gain for each head."""
    if kernels.accepts(heads):
        kernels.norm(heads, gains, epsilon, out=heads)
    else:
        heads.copy_(torch.rms_norm(heads, gains.shape[1:], None, epsilon) * gains)


def swiglu(gate_up: Tensor) -> Tensor:
    if kernels.accepts(gate_up):
        return kernels.swiglu(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate).mul_(up)


def add(total: Tensor, term: Tensor, factor: float) -> None:
    if kernels.accepts(total):
        kernels.add(total, term, factor)
    else:
        total.add_(term, alpha=factor)


def padded(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Contiguous, with zeros after it up to `length`: a collective needs one shape on all ranks."""
    if missing := length - tensor.shape[dim]:
        tensor = functional.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing))
    return tensor.contiguous()
