"""Keeps prompts' logprobs beside their cached blocks, since a prefix hit computes none.

An evaluation scores many endings of one long prefix, and would otherwise compute it for each.
"""

from itertools import islice

from stepring.scheduler.block_pool import BlockPool
from stepring.scheduler.request import Request
from stepring.v1 import executor_pb2 as pb


class PromptLogprobsCache:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._block_size = block_size
        # By block id, which bounds it: what they are of, and the entries of the block's tokens.
        self._blocks: dict[int, tuple[tuple[bytes, int], bytes]] = {}

    def store(self, request: Request, entries: list[pb.Logprobs]) -> None:
        size, top = self._block_size, request.sampling.prompt_logprobs
        for index, hash_ in enumerate(request.block_hashes[: request.prompt_length // size]):
            if (block := self._pool.find(hash_)) is not None and not self._get(hash_, top):
                own = entries[max(0, index * size - 1) : (index + 1) * size - 1]
                packed = pb.PromptLogprobs(entries=own).SerializeToString()
                self._blocks[block] = (hash_, top), packed

    def extend(self, request: Request, entries: list[pb.Logprobs]) -> None:
        """Adds to the request's entries all that follow them and are known."""
        size, top = self._block_size, request.sampling.prompt_logprobs
        first, last = (len(entries) + 1) // size, request.prompt_length // size
        for index, hash_ in islice(enumerate(request.block_hashes), first, last):
            if not (packed := self._get(hash_, top)):
                return
            entries[max(0, index * size - 1) :] = pb.PromptLogprobs.FromString(packed).entries

    def _get(self, block_hash: bytes, top: int) -> bytes | None:
        block = self._pool.find(block_hash)
        key, packed = (None, None) if block is None else self._blocks.get(block, (None, None))
        return packed if key == (block_hash, top) else None
