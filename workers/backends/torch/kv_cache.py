"""The paged KV cache. In every layer, block b has a run of slots for the tokens of this pool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo, KvLayout
from workers.device import buffer


@dataclass(frozen=True, slots=True)
class KvShape:
    """Of the layers, heads and tokens that this rank holds."""

    layers: int
    block_size: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype
    # Token i of a block is in pool i % pools, which divides the block size.
    pools: int = 1
    pool: int = 0
    first_kv_head: int = 0

    @property
    def slots(self) -> int:
        """For each block."""
        return self.block_size // self.pools

    @property
    def slot_bytes(self) -> int:
        """Of one token in one layer."""
        return 2 * self.kv_heads * self.head_size * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.layers * self.slots * self.slot_bytes

    def info(self, device_blocks: int) -> KvInfo:
        layout = KvLayout(
            layers=self.layers,
            kv_heads=self.kv_heads,
            head_dim=self.head_size,
            dtype=str(self.dtype).removeprefix("torch."),
            block_bytes=self.block_bytes,
            axes=["token", "kv", "head", "dim"],
            first_kv_head=self.first_kv_head,
            pools=self.pools,
            pool=self.pool,
        )
        return KvInfo(block_size=self.block_size, device_blocks=device_blocks, layout=layout)


class KvCache:
    def __init__(self, shape: KvShape, device_blocks: int, device: torch.device) -> None:
        self.spare_block = device_blocks  # for dummy batches; no scheduler knows of it
        size = (shape.layers, device_blocks + 1, shape.slots * 2 * shape.kv_heads)
        slots = buffer(device, (*size, shape.head_size), shape.dtype)
        self._rows = slots.flatten(2).flatten(0, 1)  # one for each block of each layer
        self._layer_starts = torch.arange(shape.layers, device=device) * (device_blocks + 1)
        # Each is (slots, key heads then value heads, head size). With a token's keys and values
        # side by side, one operation stores both and one fetches both.
        self.layers = slots.view(shape.layers, -1, 2 * shape.kv_heads, shape.head_size).unbind()

    def read(self, block_ids: list[int]) -> Tensor:
        rows = self._rows.index_select(0, self._index(block_ids))
        return rows.view(len(block_ids), len(self.layers) * rows.shape[1]).view(torch.uint8)

    def write(self, block_ids: list[int], data: Tensor) -> None:
        rows = data.to(self._rows.device).view(self._rows.dtype).view(-1, self._rows.shape[1])
        self._rows.index_copy_(0, self._index(block_ids), rows)

    def _index(self, block_ids: list[int]) -> Tensor:
        blocks = torch.tensor(block_ids, dtype=torch.int64, device=self._rows.device)
        return (blocks[:, None] + self._layer_starts).flatten()
