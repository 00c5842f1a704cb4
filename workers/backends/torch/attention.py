"""Causal attention over paged KV, for rows of any mix of lengths.

Once per pass, rows are cut into tiles of queries, and tiles of like size form padded groups. Each
layer then fetches a group's KV and makes one attention call for it. Padding repeats a slot of the
tile's own, because a mask does not stop a NaN: what a reused block still holds is never read.

Keys are numbered within this rank's pool. With one pool, a key's number is its position.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workers.backends.torch.kv_cache import KvShape, fetch
from workers.platform.tensors import upload
from workers.sequence import Row

_TILE_QUERIES = 256  # a long chunk's early tiles skip the keys that only its later ones see
_SHORT_KEYS = 64  # padding up to here costs less than another call

Position = TypeVar("Position", int, np.ndarray)


class Tile(NamedTuple):
    """Consecutive queries of one row."""

    offset: int  # of the first, among the batch's tokens
    queries: int
    position: int  # of the first
    first_key: int  # the earliest that any of them sees
    keys: int  # from there to the last that any sees; one even if they see none
    block_ids: list[int]


@dataclass(frozen=True, slots=True)
class Bounds:
    """What one group may take. A single query always fits, however long its context."""

    keys: int  # fetched
    pairs: int  # of a query and a key
    kept_bytes: int = 64 << 20  # of masks and slot lists, which all layers of a pass share


class Attention:
    """What stays the same from pass to pass."""

    def __init__(self, heads: int, kv: KvShape, device: torch.device, scale: float) -> None:
        self.heads, self.kv, self.device, self.scale = heads, kv, device, scale
        self.output_size, self.output_dtype = kv.head_size, kv.dtype  # of what `mix` gives a head
        # The cpu's kernel never holds all scores. An accelerator may fall back to one that does.
        self.holds_scores = device.type != "cpu"
        self.sharing = heads // kv.kv_heads  # query heads for each KV head
        # On the cpu, fetched KV should still be in the processor's cache when it is used.
        fetched_bytes = 16 << 20 if device.type == "cpu" else 512 << 20
        self.bounds = Bounds(keys=fetched_bytes // kv.slot_bytes, pairs=(1 << 26) // heads)

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """On tensors of (tiles, KV heads, queries or keys, size)."""
        attend = functional.scaled_dot_product_attention
        return attend(queries, keys, values, mask, scale=self.scale)

    def scratch_bytes(self, tokens: int, rows: int, max_length: int) -> int:
        """The most that a pass takes for fetched KV, masks and scores."""
        max_length = max_length // self.kv.pools + 1
        keys = max(max_length, min(self.bounds.keys, tokens * max_length))
        pairs = max(max_length, min(self.bounds.pairs, 2 * tokens * max_length))
        pair_bytes = 8 * self.sharing + 12 * self.heads * self.holds_scores
        tables = 16 * (rows + tokens * max_length // self.bounds.pairs + tokens // _TILE_QUERIES)
        plan = tables * max_length // self.kv.slots + self.bounds.kept_bytes
        # There are two plans if only some layers have a window.
        return pairs * pair_bytes + 2 * (plan + 2 * keys * self.kv.slot_bytes)


class AttentionPlan:
    """Attention for one pass, in every layer that has this window."""

    def __init__(self, attention: Attention, rows: list[Row], window: int | None) -> None:
        grouped = group_tiles(cut_tiles(rows, window, attention), attention.bounds)
        # One group without padded queries, as in most decodes, is the batch as it lies.
        in_place = len(grouped) == 1 and len({tile.queries for tile in grouped[0]}) == 1
        self._groups = [_Group(attention, tiles, window, in_place) for tiles in grouped]
        self._order = None if in_place else upload(_output_order(grouped), attention.device)
        # Groups share these buffers. Small outputs allocated between large fetches fragment
        # glibc's heap, until a pass holds as much memory as all of its fetches together.
        kv = attention.kv
        fetched = (max(group.slot_count for group in self._groups), 2 * kv.kv_heads, kv.head_size)
        self._fetched = torch.empty(fetched, dtype=kv.dtype, device=attention.device)
        sizes = [group.query_count for group in self._groups]
        width = attention.heads * attention.output_size
        self._output = self._fetched.new_empty(sum(sizes), width, dtype=attention.output_dtype)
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


def last_key(position: Position, kv: KvShape) -> Position:
    """This pool's last key at or before the position. Negative if there is none."""
    key: Position = (position - kv.pool) // kv.pools
    return key


def cut_tiles(rows: list[Row], window: int | None, attention: Attention) -> list[Tile]:
    tiles, offset, kv, bounds = [], 0, attention.kv, attention.bounds
    for row in rows:
        start, end = row.sequence.computed, row.sequence.computed + row.count
        most_keys = ((min(end, window + _TILE_QUERIES) if window else end) - 1) // kv.pools + 1
        size = max(1, min(_TILE_QUERIES, bounds.pairs // most_keys))
        for position in range(start, end, size):
            queries = min(size, end - position)
            last = max(0, last_key(position + queries - 1, kv))
            first = min(max(0, last_key(position - window, kv) + 1), last) if window else 0
            block_ids = row.sequence.block_ids
            tiles.append(Tile(offset, queries, position, first, last + 1 - first, block_ids))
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


def _output_order(groups: list[list[Tile]]) -> np.ndarray:
    """Where each of the batch's tokens lies among the groups' padded outputs."""
    order = np.empty(sum(tile.queries for tiles in groups for tile in tiles), np.int64)
    start = 0
    for tiles in groups:
        padded = max(tile.queries for tile in tiles)
        for tile in tiles:
            order[tile.offset : tile.offset + tile.queries] = range(start, start + tile.queries)
            start += padded
    return order


class _Group:
    """Keys here count from the start of the first block that a tile reads."""

    def __init__(
        self, attention: Attention, tiles: list[Tile], window: int | None, in_place: bool
    ) -> None:
        self._attention, kv = attention, attention.kv
        self._tiles = len(tiles)
        self._queries = max(tile.queries for tile in tiles)
        self._keys = max(tile.keys for tile in tiles)
        ragged = any(tile.keys < self._keys for tile in tiles)
        self._masked = self._queries > 1 or ragged or kv.pools > 1
        self.query_count, self.slot_count = len(tiles) * self._queries, len(tiles) * self._keys
        self.lookup_bytes = self.slot_count * (8 + self._queries * attention.sharing)
        self._kept: tuple[Tensor, Tensor | None] | None = None

        size, device = kv.slots, attention.device
        tables = np.zeros((len(tiles), self._keys // size + 2), np.int64)
        for table, tile in zip(tables, tiles, strict=True):
            last = tile.first_key + tile.keys - 1
            block_ids = tile.block_ids[tile.first_key // size : last // size + 1]
            table[: len(block_ids)] = block_ids
        offset, queries, position, first_key = np.array([tile[:4] for tile in tiles]).T[:, :, None]
        steps = np.minimum(np.arange(self._queries), queries - 1)
        skipped = first_key // size * size
        self._tables = upload(tables, device)
        self._first_keys = upload(first_key - skipped, device)
        # For each query: the last key that it sees, and the last that its window has left behind.
        self._seen = upload(last_key(position + steps, kv) - skipped, device)
        self._passed = None
        if window:
            self._passed = upload(last_key(position + steps - window, kv) - skipped, device)
        self._tokens = None if in_place else upload((offset + steps).ravel(), device)

    def keep_lookup(self) -> None:
        self._kept = self._lookup()

    def _lookup(self) -> tuple[Tensor, Tensor | None]:
        """The slots to fetch, and which of them each query sees."""
        size = self._attention.kv.slots
        keys = self._first_keys + torch.arange(self._keys, device=self._attention.device)
        fetched = torch.minimum(keys, self._seen[:, -1:]).clamp_(min=0)
        slots = (self._tables.gather(1, fetched // size) * size + fetched % size).flatten()
        if not self._masked:
            return slots, None
        keys = keys[:, None, None, :]
        sees = keys <= self._seen[:, None, :, None]
        if self._passed is not None:
            sees &= keys > self._passed[:, None, :, None]
        return slots, sees.repeat(1, 1, self._attention.sharing, 1)

    def attend(self, queries: Tensor, cache: Tensor, scratch: Tensor, output: Tensor) -> None:
        tiles, kv_heads, size = self._tiles, self._attention.kv.kv_heads, queries.shape[2]
        slots, mask = self._kept or self._lookup()
        if self._tokens is not None:
            queries = queries.index_select(0, self._tokens)
        fetched = fetch(cache, slots, scratch[: self.slot_count])
        keys, values = (each.view(tiles, self._keys, -1, size).transpose(1, 2) for each in fetched)
        # Heads that share a KV head pass as further queries of it, so that KV is read once.
        queries = queries.view(tiles, self._queries, -1, size).transpose(1, 2)
        queries = queries.reshape(tiles, kv_heads, -1, size)
        mixed = self._attention.mix(queries, keys, values, mask)
        mixed = mixed.view(tiles, kv_heads, -1, self._queries, mixed.shape[3])
        mixed = mixed.permute(0, 3, 1, 2, 4)
        output.view(mixed.shape).copy_(mixed)
