"""Allocates large buffers, and copies to the device without waiting for it."""

import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from workers.errors import OutOfMemoryError
from workers.platform.ascend import acl
from workers.platform.shareable import cuda


def buffer(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised. On the cpu, a page takes memory only once it has been written."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))


def pin(device: str, host: torch.Tensor) -> None:
    """In place and for good, so that an accelerator's copies to and from it do not wait."""
    if device == "cpu":
        return
    try:
        (cuda if device == "cuda" else acl).pin(host.data_ptr(), host.nbytes)
    except (OSError, AttributeError, RuntimeError, OutOfMemoryError) as error:
        print(f"warning: swaps wait for the device, as their memory is not pinned: {error}")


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
