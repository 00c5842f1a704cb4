"""Causal attention over paged KV, for rows of any mix of lengths.

Once per pass, rows are cut into tiles of queries, and tiles of like size form padded groups. Each
layer then fetches a group's KV and makes one attention call for it. Padding repeats a slot of the
tile's own, because a mask does not stop a NaN: what a reused block still holds is never read.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.torch.kv_cache import KvShape
from workers.sequence import Row

_TILE_QUERIES = 256  # a long chunk's early tiles skip the keys that only its later ones see
_SHORT_KEYS = 64  # padding up to here costs less than another call


class Tile(NamedTuple):
    """Consecutive queries of one row."""

    offset: int  # of the first, among the batch's tokens
    queries: int
    first_key: int  # the position of the earliest token that any of them sees
    keys: int  # from there up to the last query
    block_ids: list[int]


@dataclass(frozen=True, slots=True)
class Bounds:
    """What one group may take. A single query always fits, however long its context."""

    keys: int  # fetched
    pairs: int  # of a query and a key
    kept_bytes: int = 64 << 20  # of masks and slot lists, which all layers of a pass share


class Attention:
    """What stays the same from pass to pass."""

    def __init__(self, heads: int, kv: KvShape, device: torch.device) -> None:
        self.heads, self.kv, self.device = heads, kv, device
        self.sharing = heads // kv.kv_heads  # query heads for each KV head
        # On the cpu, fetched KV should still be in the processor's cache when it is used.
        fetched_bytes = 16 << 20 if device.type == "cpu" else 512 << 20
        self.bounds = Bounds(keys=fetched_bytes // kv.slot_bytes, pairs=(1 << 26) // heads)

    def scratch_bytes(self, tokens: int, rows: int, max_length: int) -> int:
        """The most that a pass takes for fetched KV, masks and scores."""
        keys = max(max_length, min(self.bounds.keys, tokens * max_length))
        pairs = max(max_length, min(self.bounds.pairs, 2 * tokens * max_length))
        # The cpu's kernel never holds all scores. An accelerator may fall back to one that does.
        pair_bytes = 8 * self.sharing + (0 if self.device.type == "cpu" else 12 * self.heads)
        tables = 16 * (rows + tokens * max_length // self.bounds.pairs + tokens // _TILE_QUERIES)
        plan = tables * max_length // self.kv.block_size + self.bounds.kept_bytes
        # There are two plans if only some layers have a window.
        return pairs * pair_bytes + 2 * (plan + 2 * keys * self.kv.slot_bytes)


class Plan:
    """Attention for one pass, in every layer that has this window."""

    def __init__(self, attention: Attention, rows: list[Row], window: int | None) -> None:
        grouped = group_tiles(cut_tiles(rows, window, attention.bounds), attention.bounds)
        # One group without padded queries, as in most decodes, is the batch as it lies.
        in_place = len(grouped) == 1 and len({tile.queries for tile in grouped[0]}) == 1
        self._groups = [_Group(attention, tiles, window, in_place) for tiles in grouped]
        self._order = None if in_place else _output_order(grouped).to(attention.device)
        # Groups share these buffers. Small outputs allocated between large fetches fragment
        # glibc's heap, until a pass holds as much memory as all of its fetches together.
        kv = attention.kv
        fetched = (max(group.slot_count for group in self._groups), 2 * kv.kv_heads, kv.head_size)
        self._fetched = torch.empty(fetched, dtype=kv.dtype, device=attention.device)
        sizes = [group.query_count for group in self._groups]
        self._output = self._fetched.new_empty(sum(sizes), attention.heads * kv.head_size)
        self._parts = self._output.split_with_sizes(sizes)
        room = attention.bounds.kept_bytes
        for group in self._groups:
            if group.lookup_bytes <= room:
                room -= group.lookup_bytes
                group.keep_lookup()

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        """From (tokens, heads, size) to (tokens, heads * size), good until the next call."""
        for group, output in zip(self._groups, self._parts, strict=True):
            group.attend(queries, cache, self._fetched, output)
        return self._output if self._order is None else self._output.index_select(0, self._order)


def cut_tiles(rows: list[Row], window: int | None, bounds: Bounds) -> list[Tile]:
    tiles, offset = [], 0
    for row in rows:
        start, end = row.sequence.computed, row.sequence.computed + row.count
        most_keys = min(end, window + _TILE_QUERIES) if window else end
        size = max(1, min(_TILE_QUERIES, bounds.pairs // most_keys))
        for position in range(start, end, size):
            queries = min(size, end - position)
            first_key = max(0, position + 1 - window) if window else 0
            keys = position + queries - first_key
            tiles.append(Tile(offset, queries, first_key, keys, row.sequence.block_ids))
            offset += queries
    return tiles


def group_tiles(tiles: list[Tile], bounds: Bounds) -> list[list[Tile]]:
    """Padding at most doubles a tile's queries, and its keys unless they are few."""

    def size_class(tile: Tile) -> int:
        return (tile.queries - 1).bit_length()

    groups: list[list[Tile]] = []
    for tile in sorted(tiles, key=lambda tile: (size_class(tile), tile.keys), reverse=True):
        if groups:
            longest = groups[-1][0]
            keys = (len(groups[-1]) + 1) * longest.keys
            if (
                size_class(tile) == size_class(longest)
                and longest.keys <= max(2 * tile.keys, _SHORT_KEYS)
                and keys <= bounds.keys
                and keys << size_class(tile) <= bounds.pairs
            ):
                groups[-1].append(tile)
                continue
        groups.append([tile])
    return [sorted(group, key=lambda tile: tile.offset) for group in groups]


def _output_order(groups: list[list[Tile]]) -> Tensor:
    """Where each of the batch's tokens lies among the groups' padded outputs."""
    order = np.empty(sum(tile.queries for tiles in groups for tile in tiles), np.int64)
    start = 0
    for tiles in groups:
        padded = max(tile.queries for tile in tiles)
        for tile in tiles:
            order[tile.offset : tile.offset + tile.queries] = range(start, start + tile.queries)
            start += padded
    return torch.from_numpy(order)


class _Group:
    """Positions here count from the start of the first block that a tile reads."""

    def __init__(
        self, attention: Attention, tiles: list[Tile], window: int | None, in_place: bool
    ) -> None:
        self._attention, self._window = attention, window
        self._tiles = len(tiles)
        self._queries = max(tile.queries for tile in tiles)
        self._keys = max(tile.keys for tile in tiles)
        self._masked = self._queries > 1 or any(tile.keys < self._keys for tile in tiles)
        self.query_count, self.slot_count = len(tiles) * self._queries, len(tiles) * self._keys
        self.lookup_bytes = self.slot_count * (8 + self._queries * attention.sharing)
        self._kept: tuple[Tensor, Tensor | None] | None = None

        size, device = attention.kv.block_size, attention.device
        tables = np.zeros((len(tiles), self._keys // size + 2), np.int64)
        for table, tile in zip(tables, tiles, strict=True):
            last_key = tile.first_key + tile.keys - 1
            block_ids = tile.block_ids[tile.first_key // size : last_key // size + 1]
            table[: len(block_ids)] = block_ids
        offset, queries, first_key, keys = np.array([tile[:4] for tile in tiles]).T[:, :, None]
        steps = np.minimum(np.arange(self._queries), queries - 1)
        first_key = first_key % size
        self._tables = torch.from_numpy(tables).to(device)
        self._first_keys = torch.from_numpy(first_key).to(device)
        self._positions = torch.from_numpy(first_key + keys - queries + steps).to(device)
        self._tokens = None if in_place else torch.from_numpy(offset + steps).flatten().to(device)

    def keep_lookup(self) -> None:
        self._kept = self._lookup()

    def _lookup(self) -> tuple[Tensor, Tensor | None]:
        """The slots to fetch, and which of them each query sees."""
        size = self._attention.kv.block_size
        keys = self._first_keys + torch.arange(self._keys, device=self._attention.device)
        fetched = torch.minimum(keys, self._positions[:, -1:])
        slots = (self._tables.gather(1, fetched // size) * size + fetched % size).flatten()
        if not self._masked:
            return slots, None
        keys, queries = keys[:, None, None, :], self._positions[:, None, :, None]
        sees = keys <= queries
        if self._window:
            sees &= keys > queries - self._window
        return slots, sees.repeat(1, 1, self._attention.sharing, 1)

    def attend(self, queries: Tensor, cache: Tensor, scratch: Tensor, output: Tensor) -> None:
        tiles, kv_heads, size = self._tiles, self._attention.kv.kv_heads, queries.shape[2]
        slots, mask = self._kept or self._lookup()
        if self._tokens is not None:
            queries = queries.index_select(0, self._tokens)
        fetched = torch.index_select(cache, 0, slots, out=scratch[: self.slot_count])
        keys, values = fetched.view(tiles, self._keys, -1, size).transpose(1, 2).chunk(2, dim=1)
        # Heads that share a KV head pass as further queries of it, so that KV is read once.
        queries = queries.view(tiles, self._queries, -1, size).transpose(1, 2)
        queries = queries.reshape(tiles, kv_heads, -1, size)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask)
        mixed = mixed.view(tiles, kv_heads, -1, self._queries, size).permute(0, 3, 1, 2, 4)
        output.view(mixed.shape).copy_(mixed)
