"""The memory that kernels read and write."""

import mmap
import weakref
from collections import defaultdict
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor


def huge_pages(size: int) -> np.ndarray:
    """Bytes that cost fewer faults and address translations. They take memory once written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class BufferPool:
    """Lends float32 buffers, and takes each back when its last tensor is gone.

    All layers so share a few, where malloc would fault pages in again and leave gaps between them.
    """

    def __init__(self) -> None:
        self.owned: dict[int, np.ndarray] = {}  # by address
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def lend(self, count: int) -> Tensor:
        free = self._free[count]
        memory = free.pop() if free else huge_pages(4 * count).view(np.float32)
        self.owned[memory.ctypes.data] = memory
        loan = memory[:]
        weakref.finalize(loan, free.append, memory)
        return torch.from_numpy(loan)
