"""Hands out block ids, and remembers what full blocks hold for as long as it can."""

import hashlib
import json
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile


def hash_root(adapter_digest: str, cache_salt: str) -> bytes:
    """Stands before a prompt's first block. Requests share blocks only if this is the same."""
    return hashlib.sha256(json.dumps([adapter_digest, cache_salt]).encode()).digest()


def hash_block(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through `previous`, by all the tokens before them."""
    return hashlib.sha256(previous + array("I", token_ids).tobytes()).digest()


def hash_blocks(
    previous: bytes,
    token_ids: Sequence[int],
    block_size: int,
    marks: Mapping[int, bytes] | None = None,
) -> Iterator[bytes]:
    """Of the full blocks. `marks` has, by a block's index, what its tokens do not say."""
    for index, end in enumerate(range(block_size, len(token_ids) + 1, block_size)):
        if marks:
            previous += marks.get(index, b"")
        yield (previous := hash_block(previous, token_ids[end - block_size : end]))


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that a cache whose memory is committed on first use stays small.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._ref_counts = [0] * size
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        """At most `num_free` blocks."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self.share(blocks)
        return blocks

    def take_cached(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for each in block_hashes:
            if (block := self._by_hash.get(each)) is None:
                break
            self._evictable.pop(block, None)
            blocks.append(block)
        self.share(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a reference to blocks that are in use."""
        ref_counts = self._ref_counts
        for block in blocks:
            ref_counts[block] += 1

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def count_cached(self, block_hashes: Iterable[bytes]) -> int:
        return sum(1 for _ in takewhile(self._by_hash.__contains__, block_hashes))

    def free(self, blocks: Sequence[int]) -> None:
        ref_counts = self._ref_counts
        # Last block first: a prefix's tail is of no use once its head has been evicted.
        for block in reversed(blocks):
            ref_counts[block] = left = ref_counts[block] - 1
            if left:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def uncache(self, is_lost: Callable[[int], bool]) -> None:
        for block in list(filter(is_lost, self._hashes)):
            del self._by_hash[self._hashes.pop(block)]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
