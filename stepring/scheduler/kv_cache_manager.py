"""Gives requests their KV blocks: prefix hits, new blocks, and swap space."""

import math
from collections.abc import Iterable, Sequence

from stepring.scheduler.block_pool import BlockPool
from stepring.scheduler.prompt_logprobs import PromptLogprobsCache
from stepring.scheduler.request import Request
from stepring.v1 import executor_pb2 as pb


class KVCacheManager:
    def __init__(self, info: pb.Info, prefix_caching: bool) -> None:
        self.block_size = info.kv.block_size
        self.device = BlockPool(info.kv.device_blocks)
        self.host = BlockPool(info.kv.host_blocks)
        self.prompt_logprobs = PromptLogprobsCache(self.device, self.block_size)
        self._prefix_caching = prefix_caching and not info.kv.states

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def allocate(self, request: Request, watermark: int) -> bool:
        """All the blocks that it fills before it samples, if `watermark` more then stay free."""
        hits = self._take_hits(request) if self._prefix_caching and not request.host_blocks else []
        # A handover brings one more token.
        end = min(len(request.token_ids) + bool(request.handover), request.max_length - 1)
        needed = self.blocks_for(end) - len(hits)
        if needed + watermark > self.device.num_free:
            self.device.free(hits)
            return False

        request.blocks = hits + self.device.allocate(needed)
        request.cached_blocks = len(hits)
        if not request.host_blocks:
            request.computed_tokens = request.written_tokens = len(hits) * self.block_size
        return True

    def append_blocks(self, request: Request, count: int) -> list[int]:
        """At most as many as are free."""
        new_blocks = self.device.allocate(count)
        request.blocks += new_blocks
        return new_blocks

    def cache_blocks(self, request: Request) -> None:
        full_blocks = request.written_tokens // self.block_size
        if self._prefix_caching and full_blocks > request.cached_blocks:
            request.extend_block_hashes(full_blocks, self.block_size)
            for index in range(request.cached_blocks, full_blocks):
                self.device.cache(request.blocks[index], request.block_hashes[index])
            request.cached_blocks = full_blocks

    def free(self, request: Request) -> None:
        self.device.free(request.blocks)
        request.blocks = []

    def free_host(self, request: Request) -> None:
        self.host.free(request.host_blocks)
        request.host_blocks = []

    def swap_out(self, request: Request, step: pb.Step) -> bool:
        """Has the step copy its KV to the host, if there is room."""
        computed = request.blocks[: self.blocks_for(request.computed_tokens)]
        if not 0 < len(computed) <= self.host.num_free:
            return False
        request.host_blocks = self.host.allocate(len(computed))
        step.swap_out.sources.extend(computed)
        step.swap_out.targets.extend(request.host_blocks)
        return True

    def swap_in(self, request: Request, step: pb.Step) -> list[int]:
        """Returns the host blocks, which are the caller's to free."""
        host_blocks, request.host_blocks = request.host_blocks, []
        step.swap_in.sources.extend(host_blocks)
        step.swap_in.targets.extend(request.blocks[: len(host_blocks)])
        return host_blocks

    def cut_to(self, kept: pb.KeptKv, requests: Iterable[Request]) -> list[Request]:
        """Forgets the cached blocks that were lost, and returns the requests that miss KV."""
        device, host = kept.device_tokens[:], kept.host_tokens[:]
        self.device.uncache(lambda block: device[block] < self.block_size)
        return [
            each
            for each in requests
            if not self._is_written(each.blocks, device, each.written_tokens)
            or not self._is_written(each.host_blocks, host, each.written_tokens)
        ]

    def _is_written(self, table: list[int], counts: Sequence[int], tokens: int) -> bool:
        size = self.block_size
        wanted = (min(left, size) for left in range(tokens, 0, -size))
        return all(counts[block] >= count for block, count in zip(table, wanted, strict=False))

    def _take_hits(self, request: Request) -> list[int]:
        # At least one token is left to compute, as sampling needs its logits.
        usable = len(request.token_ids) - 1
        request.extend_block_hashes(usable // self.block_size, self.block_size)
        if (entries := request.prompt_logprobs) is not None and not request.handover:
            self.prompt_logprobs.extend(request, entries)
            usable = min(usable, len(entries))
        return self.device.take_cached(request.block_hashes[: usable // self.block_size])
