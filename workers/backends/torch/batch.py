"""Lays the rows of a forward pass end to end as tensors."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from workers.sequence import Row


@dataclass(frozen=True, slots=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    slots: Tensor  # where each token's KV goes
    sampling: Tensor  # the last token of each row that samples

    @classmethod
    def of(cls, rows: list[Row], block_size: int, device: torch.device) -> Self:
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        sampling: list[int] = []
        for row in rows:
            sequence, table = row.sequence, row.sequence.block_ids
            span = range(sequence.computed, sequence.computed + row.count)
            token_ids += sequence.token_ids[span.start : span.stop]
            positions += span
            slots += [table[p // block_size] * block_size + p % block_size for p in span]
            if row.samples:
                sampling.append(len(token_ids) - 1)
        packed = torch.tensor(token_ids + positions + slots + sampling, device=device)
        return cls(*packed.split_with_sizes([len(token_ids)] * 3 + [len(sampling)]))
