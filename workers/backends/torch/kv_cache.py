"""The paged KV cache. In every layer, block b has a run of slots for the tokens of this pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo, KvLayout
from workers.kept import KeptMemory
from workers.platform.tensors import buffer, upload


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
    apart: bool = False  # a layer has all its keys, and then all its values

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
    def __init__(
        self,
        shape: KvShape,
        device_blocks: int,
        device: torch.device,
        kept: KeptMemory | None = None,
        name: str = "model",
    ) -> None:
        self.spare_block = device_blocks  # for dummy batches; no scheduler knows of it
        size = (shape.layers, device_blocks + 1, shape.slots * 2 * shape.kv_heads)
        if kept and kept.is_on:
            length = (device_blocks + 1) * shape.block_bytes
            mapping, self.found = kept.cache(name, length)
            slots = mapping.tensor(0, length).view(shape.dtype)
        else:
            slots, self.found = buffer(device, (*size, shape.head_size), shape.dtype), False
        self._shape, self._device = shape, device
        planes = shape.layers * (2 if shape.apart else 1)
        self._rows = slots.view(planes * (device_blocks + 1), -1)  # one for each block of a plane
        self._plane_starts = torch.arange(planes, device=device) * (device_blocks + 1)
        # Each is (slots, key heads then value heads, head size). With a token's keys and values
        # side by side, one operation stores both and one fetches both.
        # Kept apart, it is (keys then values, slots, heads, head size).
        layer = (2, -1, shape.kv_heads) if shape.apart else (-1, 2 * shape.kv_heads)
        self.layers = slots.view(shape.layers, *layer, shape.head_size).unbind()

    def read(self, block_ids: list[int]) -> Tensor:
        rows = self._rows.index_select(0, self._index(block_ids))
        if self._shape.apart:  # blocks travel in one layout, whatever the device
            rows = self._swap_axes(rows, 2, self._shape.slots)
        return rows.view(torch.uint8).view(len(block_ids), self._shape.block_bytes)

    def write(self, block_ids: list[int], data: Tensor) -> None:
        rows = data.to(self._device).view(self._rows.dtype)
        if self._shape.apart:
            rows = self._swap_axes(rows, self._shape.slots, 2)
        self._rows.index_copy_(0, self._index(block_ids), rows.view(-1, self._rows.shape[1]))

    def clear_spare(self) -> None:
        for start in range(self.spare_block, len(self._rows), self.spare_block + 1):
            self._rows[start].zero_()

    def _swap_axes(self, rows: Tensor, outer: int, inner: int) -> Tensor:
        width = self._shape.kv_heads * self._shape.head_size
        return rows.view(-1, outer, inner, width).transpose(1, 2).contiguous()

    def _index(self, block_ids: list[int]) -> Tensor:
        return (upload(block_ids, self._device)[:, None] + self._plane_starts).flatten()


def store(cache: Tensor, slots: Tensor, kv: Tensor) -> None:
    """Puts (tokens, key heads then value heads, size) in one of `KvCache.layers`."""
    if cache.dim() == 3:
        cache.index_copy_(0, slots, kv)
    else:
        for plane, half in zip(cache, kv.chunk(2, dim=1), strict=True):
            plane.index_copy_(0, slots, half)


def fetch(cache: Tensor, slots: Tensor, scratch: Tensor) -> Sequence[Tensor]:
    """The keys and the values, each (slots, heads, size), in the memory of `scratch`."""
    if cache.dim() == 3:
        return torch.index_select(cache, 0, slots, out=scratch).chunk(2, dim=1)
    halves = zip(cache, scratch.view(2, len(slots), *cache.shape[2:]), strict=True)
    return [torch.index_select(plane, 0, slots, out=half) for plane, half in halves]
