"""The matrix product, on weights from `pack`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from workers.kernels import launch

_TILE_HEIGHT = 16


class Matrix:
    def __init__(
        self, packed: Tensor, shape: Sequence[int], bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        """`shape` is the weight's before packing, and `dtype` the model's."""
        self._outputs, self._inputs = shape
        self._stored, self._terms = launch.stored(packed), _terms(packed.dtype, dtype)
        self._stream_bytes = packed.stride(0) * packed.itemsize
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
            self._tensors | {"in": rows, "out": out} | self._scratch(len(rows)),
            terms=self._terms,
            stream_bytes=self._stream_bytes,
            stored=self._stored,
            inputs=self._inputs,
            outputs=self._outputs,
            in_stride=rows.stride(0),
        )
        return out

    def _scratch(self, rows: int) -> dict[str, Tensor]:
        if not self._terms:
            return {}
        lines = math.ceil(rows / (_TILE_HEIGHT // self._terms)) * _TILE_HEIGHT
        lines, depth = min(lines, launch.constant("SCRATCH_ROWS")), launch.constant("TERMS_AT_ONCE")
        terms = lines * math.ceil(self._inputs / depth) * depth
        return {"scratch": launch.scratch(rows, terms // 2)}


def _terms(stored: torch.dtype, dtype: torch.dtype) -> int:
    """How many bfloat16 each input becomes. Three hold a float32 exactly, and pay only on AMX."""
    if stored != torch.bfloat16 or launch.isa not in ("AVX512_BF16", "AMX"):
        return 0
    if dtype == torch.bfloat16:
        return 1
    return 3 if launch.isa == "AMX" else 0
