"""Hands out block ids, and remembers what full blocks hold for as long as it can."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile


def digest(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through `previous`, by all the tokens before them."""
    return hashlib.sha256(previous + array("I", token_ids).tobytes()).digest()


def chain(previous: bytes, token_ids: Sequence[int], block_size: int) -> Iterator[bytes]:
    """The digests of the full blocks."""
    for end in range(block_size, len(token_ids) + 1, block_size):
        yield (previous := digest(previous, token_ids[end - block_size : end]))


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        # A stack, so that a cache whose memory is committed on first use stays small.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._users: Counter[int] = Counter()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def take(self, count: int) -> list[int]:
        """At most `free` blocks."""
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self._users.update(blocks)
        return blocks

    def take_cached(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for each in digests:
            if (block := self._by_digest.get(each)) is None:
                break
            self._evictable.pop(block, None)
            blocks.append(block)
        self._users.update(blocks)
        return blocks

    def share(self, blocks: Sequence[int]) -> None:
        """Adds a user to blocks that have one."""
        self._users.update(blocks)

    def count_cached(self, digests: Iterable[bytes]) -> int:
        return sum(1 for _ in takewhile(self._by_digest.__contains__, digests))

    def give_back(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix's tail is of no use once its head has been evicted.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._digests:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, content: bytes) -> None:
        if self._by_digest.setdefault(content, block) == block:
            self._digests[block] = content

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block
