"""Moves KV blocks within the device, and between it and the host's swap space."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo, Step
from workers.backends.base import Backend
from workers.platform import tensors

# Moves go through a temporary tensor on the device, and this bounds it.
CHUNK_BYTES = 64 << 20


class BlockMover:
    def __init__(self, backend: Backend, kv: KvInfo) -> None:
        self._backend = backend
        self._block_bytes = kv.layout.block_bytes
        size = kv.host_blocks * self._block_bytes
        # `found` says whether the swap space holds what the rank's last worker left there.
        memory, self.found = backend.placement.store.segment("kv/swap", size)
        self._swap = torch.frombuffer(memory, dtype=torch.uint8)
        if size:
            tensors.pin(backend.spec.device, self._swap)
        self._chunk = max(1, CHUNK_BYTES // self._block_bytes)

    def move(self, step: Step) -> None:
        """Only queues the moves. The host never reads the swap space, so one stream orders all."""
        read, write = self._backend.read_blocks, self._backend.write_blocks
        for host_ids, block_ids in self._chunks(step.swap_out.targets, step.swap_out.sources):
            for on_host, on_device in self._spans(host_ids, read(block_ids)):
                on_host.copy_(on_device, non_blocking=True)
        for host_ids, block_ids in self._chunks(step.swap_in.sources, step.swap_in.targets):
            shape = len(block_ids), self._block_bytes
            data = torch.empty(shape, dtype=torch.uint8, device=self._backend.spec.device)
            for on_host, on_device in self._spans(host_ids, data):
                on_device.copy_(on_host, non_blocking=True)
            write(block_ids, data)
        for sources, targets in self._chunks(step.copy.sources, step.copy.targets):
            write(targets, read(sources))

    def _chunks(
        self, keys: Sequence[int], values: Sequence[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Sorted by `keys`, so that neighbours in the swap space travel in one copy."""
        pairs = sorted(zip(keys, values, strict=True))
        for start in range(0, len(pairs), self._chunk):
            chunk = pairs[start : start + self._chunk]
            yield [key for key, _ in chunk], [value for _, value in chunk]

    def _spans(self, host_ids: list[int], data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs unbroken stretches of the swap space with their bytes in `data`."""
        data, done = data.view(-1), 0
        for _, run in groupby(enumerate(host_ids), lambda entry: entry[1] - entry[0]):
            ids = [host_id for _, host_id in run]
            start, size = ids[0] * self._block_bytes, len(ids) * self._block_bytes
            yield self._swap.narrow(0, start, size), data.narrow(0, done, size)
            done += size
