"""Which instruction set there is, and how ops reach it: one at a time, or as a captured graph."""

import math
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workers.kernels.buffers import BufferPool

try:
    from workers.kernels._native import ffi, lib
except ImportError:
    ffi = lib = None

ISAS = ("AVX2", "AVX512", "AVX512_BF16", "AMX")  # as `enum isa`


def _best_isa() -> str | None:
    # torch asks the processor, and lets ATEN_CPU_CAPABILITY choose less.
    capability = torch.backends.cpu.get_cpu_capability()
    if not lib or capability not in ISAS:
        return None
    if capability == "AVX512" and "ATEN_CPU_CAPABILITY" not in os.environ:
        return ISAS[int(lib.kernels_extend_avx512())]
    return capability


isa = _best_isa()

_POOLED_ELEMENTS = 1 << 16

_capturing: "Graph | None" = None


class Graph:
    """Replays the kernels that `work` called, on the same memory, with no Python between them.

    Capturing runs none of them. Of torch, `work` may use only views: nothing else is replayed.
    Every kernel must take all of its `rows`, so that a replay can take only the first few.
    """

    def __init__(self, work: Callable[[], object], rows: int) -> None:
        global _capturing
        self._rows = rows
        self._ops: list[dict[str, Any]] = []
        self.pool = BufferPool()
        self._held: list[Tensor] = []  # all else that the ops point to
        _capturing = self
        try:
            work()
        finally:
            _capturing = None
        self._packed = ffi.new("struct op[]", self._ops)
        self._ops.clear()

    def replay(self, rows: int) -> None:
        if rows > self._rows:
            raise ValueError(f"cannot replay {rows} rows of a graph of {self._rows}")
        _run(self._packed, rows)

    def add(self, op: dict[str, Any], rows: int, tensors: list[Tensor]) -> None:
        if rows != self._rows:
            raise ValueError(f"cannot capture a kernel on {rows} rows in a graph of {self._rows}")
        self._ops.append(op)
        self._held += (t for t in tensors if t.untyped_storage().data_ptr() not in self.pool.owned)


def empty(*shape: int) -> Tensor:
    """The first axis is a pass's tokens, or what else stays the same through its layers."""
    count = math.prod(shape)
    if _capturing:
        return _capturing.pool.lend(count).view(shape)
    if count < _POOLED_ELEMENTS:
        return torch.empty(shape, dtype=torch.float32)
    return _pool_for(shape[0]).lend(count).view(shape)


def scratch(rows: int, count: int) -> Tensor:
    """Room for so many float32, for a kernel on these rows."""
    return empty(rows, -(-count // max(rows, 1)))


@lru_cache(maxsize=2)
def _pool_for(rows: int) -> BufferPool:
    """A pass has buffers for its tokens, and for its logits. Older ones are let go."""
    return BufferPool()


def launch(name: str, rows: int, tensors: dict[str, Tensor], **numbers: float) -> None:
    """The keys are the fields of `struct name` in kernels.h."""
    fields = {key: ffi.cast("void *", tensor.data_ptr()) for key, tensor in tensors.items()}
    op = {"kind": constant(f"OP_{name}"), name: fields | numbers}
    if _capturing:
        _capturing.add(op, rows, list(tensors.values()))
    else:
        _run(ffi.new("struct op[]", [op]), rows)


def constant(name: str) -> int:
    value: int = getattr(lib, name.upper())
    return value


def stored(tensor: Tensor) -> int:
    """As `enum stored`."""
    return constant(f"STORED_{str(tensor.dtype).removeprefix('torch.')}")


def layout(weight: Tensor) -> tuple[int, int]:
    """As `struct layout`."""
    found = lib.kernels_layout(constant(f"ISA_{isa}"), stored(weight))
    return found.width, found.streams


def _run(ops: Any, rows: int) -> None:
    lib.kernels_run(constant(f"ISA_{isa}"), ops, len(ops), rows, torch.get_num_threads())
