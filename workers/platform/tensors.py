"""Allocates large buffers, and copies to the device without waiting for it."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike


def buffer(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised. On the cpu, a page takes memory only once it has been written."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))


def host_slabs(device: str, size: int) -> list[torch.Tensor]:
    """`size` bytes on the host in all, pinned if an accelerator copies to and from them."""
    if device == "cpu":
        return [buffer(torch.device("cpu"), [size], torch.uint8)]
    # torch and torch_npu round each pinned allocation up to a power of two.
    powers = (1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1)
    return [torch.empty(power, dtype=torch.uint8, pin_memory=True) for power in powers]


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> torch.Tensor:
    """Queues a copy to the device and does not wait. On the cpu, it may share `values`."""
    return to_device(torch.from_numpy(np.ascontiguousarray(values, dtype)), device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`upload` for a tensor on the host, which is not pinned."""
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would wait for the stream. torch keeps a pool of pinned buffers,
    # and hands this one out again only after an event that it records behind the copy.
    return tensor.pin_memory().to(device, non_blocking=True)
