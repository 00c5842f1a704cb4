"""Lays out a weight matrix as `struct layout` says, in the checkpoint's own width."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from workers.kernels import launch

_STAGGER_BYTES = 256  # streams an odd multiple of it apart fall in different sets of the cache
_SLAB_BYTES = 1 << 20


def _ordinary(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


def pack(weight: Tensor, take: Callable[[int], Tensor] = _ordinary) -> Tensor:
    """From float32, float16 or bfloat16. `take` gives so many bytes, at the start of a line."""
    dtype, (outputs, inputs), (width, streams) = weight.dtype, weight.shape, launch.layout(weight)
    if any(missing := (0, -inputs % (2 * streams), 0, -outputs % width)):
        weight = functional.pad(weight, missing)
    if dtype == torch.bfloat16:  # a lane holds a pair's weights
        weight = weight.contiguous().view(torch.int32)
    pair = 1 if dtype == torch.bfloat16 else 2
    source = weight.reshape(len(weight) // width, width, -1, streams, pair).permute(3, 0, 2, 4, 1)
    used = weight.nbytes // streams
    length = used + (_STAGGER_BYTES - used) % (2 * _STAGGER_BYTES)
    packed = take(streams * length).view(streams, length)
    packed[:, used:] = 0
    target = packed[:, :used].view(weight.dtype).view(source.shape)
    # Each stream takes a part of every line, so the source should stay in the cache meanwhile.
    panels = max(1, _SLAB_BYTES // weight[:width].nbytes)
    for first in range(0, source.shape[1], panels):
        target[:, first : first + panels] = source[:, first : first + panels]
    return packed.view(dtype)
