"""Which instruction set there is, and how ops reach it: one at a time, or as a recorded graph."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

try:
    from workers.kernels._native import ffi, lib
except ImportError:
    ffi = lib = None

# torch asks the processor, and lets ATEN_CPU_CAPABILITY choose less.
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
isa = _CAPABILITY if lib and _CAPABILITY in ("AVX2", "AVX512") else None

_recording: "Graph | None" = None


class Graph:
    """Replays the kernels that `work` called, on the same memory, with no Python between them.

    Recording runs none of them. Of torch, `work` may use only views: nothing else is replayed.
    """

    def __init__(self, work: Callable[[], object]) -> None:
        global _recording
        self._ops: list[dict[str, Any]] = []
        self._held: list[object] = []  # all that the ops point to
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._own: set[int] = set()
        _recording = self
        try:
            work()
        finally:
            _recording = None
        self._packed = ffi.new("struct op[]", self._ops)
        self._ops.clear()

    def replay(self) -> None:
        _run(self._packed)

    def add(self, op: dict[str, Any], tensors: list[Tensor]) -> None:
        self._ops.append(op)
        self._held += (t for t in tensors if t.untyped_storage().data_ptr() not in self._own)

    def empty(self, size: int) -> Tensor:
        """Memory that `work` has let go of is used again, so all layers share a few buffers."""
        free = self._free[size]
        if not free:
            free.append(torch.empty(size, dtype=torch.float32).numpy())
            self._held.append(free[0])
            self._own.add(free[0].ctypes.data)
        memory = free.pop()
        loan = memory[:]
        weakref.finalize(loan, free.append, memory)
        return torch.from_numpy(loan)


def empty(*shape: int) -> Tensor:
    if _recording:
        return _recording.empty(math.prod(shape)).view(shape)
    return torch.empty(shape, dtype=torch.float32)


def launch(name: str, rows: int, tensors: dict[str, Tensor], **numbers: float) -> None:
    """The keys are the fields of `struct name` in kernels.h."""
    fields = {key: ffi.cast("void *", tensor.data_ptr()) for key, tensor in tensors.items()}
    op = {"kind": constant(f"OP_{name}"), "rows": rows, name: fields | numbers}
    if _recording:
        _recording.add(op, list(tensors.values()))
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
