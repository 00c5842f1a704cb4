"""Reads and writes the KV blocks in vLLM's cache tensors, whatever the platform's layout."""

import numpy as np
import torch
from torch import Tensor

from workers.errors import ConfigError
from workers.platform.tensors import upload

# vLLM pads block tables with its block 0, so stepring's block n is vLLM's block n + RESERVED.
RESERVED = 1


class KvBlocks:
    def __init__(self, layers: list[list[Tensor]], device_blocks: int) -> None:
        """`layers` has each layer's tensors, with the kernel's blocks on their first axis.

        A kernel that works on smaller blocks cuts each of ours into consecutive pieces.
        """
        self.parts = [part for parts in layers for part in parts]
        count = device_blocks + RESERVED
        self._pieces, rest = divmod(len(self.parts[0]), count)
        if rest or any(len(part) != len(self.parts[0]) for part in self.parts):
            shapes = sorted({tuple(part.shape) for part in self.parts})
            raise ConfigError(
                f"vLLM keeps {count} KV blocks in tensors of shape {shapes}, which stepring "
                "cannot divide into blocks: choose another attention backend or model"
            )
        self._widths = [part.numel() * part.itemsize // count for part in self.parts]
        self.block_bytes = sum(self._widths)

    def read(self, block_ids: list[int]) -> Tensor:
        index = self._index(block_ids)
        return torch.cat(
            [
                part[index].contiguous().view(torch.uint8).view(len(block_ids), width)
                for part, width in zip(self.parts, self._widths, strict=True)
            ],
            dim=1,
        )

    @torch.inference_mode()  # in which vLLM may have made the tensors
    def write(self, block_ids: list[int], data: Tensor) -> None:
        index = self._index(block_ids)
        columns = data.to(index.device).split_with_sizes(self._widths, dim=1)
        for part, column in zip(self.parts, columns, strict=True):
            part[index] = column.contiguous().view(part.dtype).view(len(index), *part.shape[1:])

    def parts_of(self, block: Tensor) -> list[Tensor]:
        """Views of one row that `read` gave, shaped like a cache of that block alone."""
        return [
            column.view(part.dtype).view(self._pieces, *part.shape[1:])
            for part, column in zip(self.parts, block.split_with_sizes(self._widths), strict=True)
        ]

    def _index(self, block_ids: list[int]) -> Tensor:
        first = (np.array(block_ids, np.int64) + RESERVED) * self._pieces
        return upload((first[:, None] + np.arange(self._pieces)).ravel(), self.parts[0].device)
