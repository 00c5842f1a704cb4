"""Which instruction set there is, and how ops reach it: one at a time, or as a captured graph."""

import math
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

# torch asks the processor, and lets ATEN_CPU_CAPABILITY choose less.
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
isa = _CAPABILITY if lib and _CAPABILITY in ("AVX2", "AVX512") else None

_POOLED_ELEMENTS = 1 << 16

_capturing: "Graph | None" = None


class Graph:
    """Replays the kernels that `work` called, on the same memory, with no Python between them.

    Capturing runs none of them. Of torch, `work` may use only views: nothing else is replayed.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        global _capturing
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

    def replay(self) -> None:
        _run(self._packed)

    def add(self, op: dict[str, Any], tensors: list[Tensor]) -> None:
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


@lru_cache(maxsize=2)
def _pool_for(rows: int) -> BufferPool:
    """A pass has buffers for its tokens, and for its tiles or logits. Older ones are let go."""
    return BufferPool()


def launch(name: str, rows: int, tensors: dict[str, Tensor], **numbers: float) -> None:
    """The keys are the fields of `struct name` in kernels.h."""
    fields = {key: ffi.cast("void *", tensor.data_ptr()) for key, tensor in tensors.items()}
    op = {"kind": constant(f"OP_{name}"), "rows": rows, name: fields | numbers}
    if _capturing:
        _capturing.add(op, list(tensors.values()))
    else:
        _run(ffi.new("struct op[]", [op]))


def constant(name: str) -> int:
    value: int = getattr(lib, name.upper())
    return value


def panel_width() -> int:
    width: int = lib.kernels_panel_width(constant(f"ISA_{isa}"))
    return width


def _run(ops: Any) -> None:
    lib.kernels_run(constant(f"ISA_{isa}"), ops, len(ops), torch.get_num_threads())
