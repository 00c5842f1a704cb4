"""A weight matrix laid out for linear.h, in the checkpoint's own width."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from workers.kernels import launch
from workers.kernels.buffers import huge_pages

_ARENA_BYTES = 256 << 20
_LINE_BYTES = 64


class _Arena:
    """Lays matrices end to end on huge pages, which most are too small to get by themselves.

    Decode reads all weights in every step, and on small pages it waits for address translation.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = torch.from_numpy(huge_pages(max(size, _ARENA_BYTES)))
        taken = self._free[:size]
        self._free = self._free[math.ceil(size / _LINE_BYTES) * _LINE_BYTES :]
        return taken


_arena = _Arena()


class Matrix:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is float32, float16 or bfloat16. Widening it is exact."""
        self._outputs, self._inputs = weight.shape
        self._stored = launch.constant(f"STORED_{str(weight.dtype).removeprefix('torch.')}")
        width = launch.panel_width()
        if any(missing := (0, self._inputs % 2, 0, -self._outputs % width)):
            weight = functional.pad(weight, missing)
        if weight.dtype == torch.bfloat16:  # a lane holds two inputs' weights
            weight = weight.contiguous().view(torch.int32)
        panels = weight.reshape(-1, width, weight.shape[1]).mT
        packed = _arena.take(weight.nbytes).view(weight.dtype).view(panels.shape).copy_(panels)
        self._tensors = {"weights": packed} | ({} if bias is None else {"bias": bias.float()})

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.shape[1] != self._inputs or rows.dtype != torch.float32:
            raise ValueError(f"{rows.dtype} rows of {rows.shape[1]} for {self._inputs} inputs")
        if rows.stride(1) != 1:
            rows = rows.contiguous()
        out = launch.empty(len(rows), self._outputs)
        launch.launch(
            "linear",
            len(rows),
            self._tensors | {"in": rows, "out": out},
            stored=self._stored,
            inputs=self._inputs,
            outputs=self._outputs,
            in_stride=rows.stride(0),
        )
        return out
