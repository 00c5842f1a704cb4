"""Gives requests their KV blocks for one epoch: prefix hits, new blocks, and swap space."""

import math

from stepring.scheduler.block_pool import BlockPool
from stepring.scheduler.request import Request
from stepring.v1 import executor_pb2 as pb


class KVCacheManager:
    def __init__(self, info: pb.Info, prefix_caching: bool) -> None:
        self.block_size = info.kv.block_size
        self.device = BlockPool(info.kv.device_blocks)
        self.host = BlockPool(info.kv.host_blocks)
        self._prefix_caching = prefix_caching

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def allocate(self, request: Request, watermark: int) -> bool:
        """All the blocks that it fills before it samples, if `watermark` more then stay free."""
        length = len(request.token_ids)
        hits = []
        if self._prefix_caching and not request.host_blocks:
            # At least one token is left to compute, as sampling needs its logits.
            full_blocks = (length - 1) // self.block_size
            request.extend_block_hashes(full_blocks, self.block_size)
            hits = self.device.take_cached(request.block_hashes[:full_blocks])
        # A handover brings one more token.
        end = min(length + bool(request.handover), request.max_length - 1)
        needed = self.blocks_for(end) - len(hits)
        if needed + watermark > self.device.num_free:
            self.device.free(hits)
            return False

        request.blocks = hits + self.device.allocate(needed)
        request.cached_blocks = len(hits)
        if not request.host_blocks:
            request.computed_tokens = len(hits) * self.block_size
        return True

    def append_blocks(self, request: Request, count: int) -> list[int]:
        """At most as many as are free."""
        new_blocks = self.device.allocate(count)
        request.blocks += new_blocks
        return new_blocks

    def cache_blocks(self, request: Request, computed: int) -> None:
        full_blocks = computed // self.block_size
        if self._prefix_caching and full_blocks > request.cached_blocks:
            request.extend_block_hashes(full_blocks, self.block_size)
            for index in range(request.cached_blocks, full_blocks):
                self.device.cache(request.blocks[index], request.block_hashes[index])
            request.cached_blocks = full_blocks

    def free(self, request: Request) -> None:
        self.device.free(request.blocks)
        request.blocks = []

    def swap_out(self, request: Request, step: pb.Step) -> bool:
        """Has the step copy its KV to the host, if there is room."""
        computed = request.blocks[: self.blocks_for(request.computed_tokens)]
        if len(computed) > self.host.num_free:
            return False
        request.host_blocks = self.host.allocate(len(computed))
        step.swap_out.sources.extend(computed)
        step.swap_out.targets.extend(request.host_blocks)
        return True

    def swap_in(self, request: Request, step: pb.Step) -> None:
        step.swap_in.sources.extend(request.host_blocks)
        step.swap_in.targets.extend(request.blocks[: len(request.host_blocks)])
        self.host.free(request.host_blocks)
        request.host_blocks = []
