"""A pass on the cpu's kernels, which attend over the pages in place."""

import numpy as np
import torch
from torch import Tensor

from workers import kernels
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch
from workers.platform.tensors import upload
from workers.sequence import Row


class KernelBatch(Batch):
    def _plan(self, rows: list[Row], attention: Attention, windows: set[int | None]) -> None:
        size, self._scale = attention.kv.block_size, attention.scale
        needed = [(row.sequence.computed + row.count - 1) // size + 1 for row in rows]
        tables = np.zeros((len(rows), max(needed)), np.int32)
        each = max(1, kernels.TILE_QUERIES // attention.sharing)
        tiles, offset = [], 0
        for index, (row, blocks) in enumerate(zip(rows, needed, strict=True)):
            tables[index, :blocks] = row.sequence.block_ids[:blocks]
            end = offset + row.count
            tiles += [(at, min(each, end - at), index) for at in range(offset, end, each)]
            offset = end
        device = attention.device
        self.pages = kernels.Pages(
            upload(tiles, device), self.positions, torch.from_numpy(tables), size
        )

    def attend(self, qkv: Tensor, window: int | None, cache: Tensor) -> Tensor:
        kernels.store(cache, self._slot_mapping, qkv[:, self._heads :])
        return kernels.attend(qkv[:, : self._heads], cache, self.pages, window, self._scale)

    def make_room(self, tokens: int, max_length: int) -> None:
        """So that `copy_from` takes any pass of so many tokens. What none fills takes no memory."""
        size = self.pages.block_size
        self.positions, self._slot_mapping = torch.empty(2, tokens, dtype=torch.int64)
        tiles = torch.empty(tokens, 3, dtype=torch.int64)
        tables = torch.empty(tokens, max_length // size + 1, dtype=torch.int32)
        self.pages = kernels.Pages(tiles, self.positions, tables, size)

    def copy_from(self, other: "KernelBatch") -> None:
        """Takes on another pass, at the start of the memory that a graph reads."""
        tokens, (tiles, _, tables, _) = len(other.positions), other.pages
        self.positions[:tokens] = other.positions
        self._slot_mapping[:tokens] = other._slot_mapping
        self.pages.tiles[: len(tiles)] = tiles
        self.pages.tables[: len(tables), : tables.shape[1]] = tables
