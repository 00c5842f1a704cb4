"""The cpu's: a memfd."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from workers.platform.shareable.base import HUGE_PAGE, Driver, Mapping, round_up
from workers.store import new_memfd

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MADV_COLLAPSE = 25  # since Linux 6.1
_COLLAPSE_BYTES = 32 << 20  # for a thread at a time
_MOST_THREADS = 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class HostDriver(Driver):
    is_zeroed = True

    def create(self, size: int) -> int:
        return new_memfd("tensors", size)

    def map(self, fd: int, size: int) -> Mapping:
        return HostMapping(size, fd)


class HostMapping(Mapping):
    """A page takes memory once it is used. The mapping goes with the last of its tensors."""

    def __init__(self, size: int, fd: int | None = None) -> None:
        """Without a descriptor, it is this process's alone."""
        self._is_shared = fd is not None
        self._pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        # Huge pages need an aligned address, which Python's mmap cannot ask for.
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self._start = -self._address % HUGE_PAGE
        self._huge_end = 0
        if fd is not None:
            address = self._address + self._start
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            if _libc.mmap(address, size, access, flags, fd, 0) != address:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def tensor(self, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        start = self._start + offset
        return torch.frombuffer(
            self._pages, dtype=dtype, count=size // dtype.itemsize, offset=start
        )

    def prepare_to_write(self, offset: int, size: int) -> None:
        """Decode reads all weights in every step, and on small pages it waits for translations."""
        first = self._start + max(self._huge_end, offset // HUGE_PAGE * HUGE_PAGE)
        self._huge_end = round_up(offset + size, HUGE_PAGE)
        length = self._start + self._huge_end - first
        with suppress(OSError):  # Linux may lack them, or have none free
            self._pages.madvise(mmap.MADV_HUGEPAGE, first, length)
            if self._is_shared:
                self._collapse(first, first + length)

    def _collapse(self, first: int, end: int) -> None:
        """Most machines fault a memfd in by small pages, whatever the advice.

        Collapsing overrides that, where there is a page already, and later mappings find it done.
        """

        def collapse(start: int) -> None:
            # The kernel zeroes the rest, and mmap's own method would hold the GIL meanwhile.
            _libc.madvise(self._address + start, min(_COLLAPSE_BYTES, end - start), _MADV_COLLAPSE)

        for start in range(first, end, HUGE_PAGE):
            self._pages[start] = 0
        if end - first <= _COLLAPSE_BYTES:
            collapse(first)
            return
        with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
            list(threads.map(collapse, range(first, end, _COLLAPSE_BYTES)))
