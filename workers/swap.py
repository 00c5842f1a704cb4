"""Moves KV blocks within the device, and between it and the host's swap space."""

from collections.abc import Iterator

from stepring.v1.executor_pb2 import BlockPairs, KvInfo, Step
from workers import device
from workers.backends.base import Backend

# Moves go through a temporary tensor on the device, and this bounds it.
CHUNK_BYTES = 64 << 20


class BlockMover:
    def __init__(self, backend: Backend, kv: KvInfo) -> None:
        self.host_blocks = kv.host_blocks
        self._backend = backend
        self._host = device.host_buffer(
            backend.spec.device, (kv.host_blocks, kv.layout.block_bytes)
        )
        self._chunk = max(1, CHUNK_BYTES // kv.layout.block_bytes)

    def move(self, step: Step) -> None:
        read, write = self._backend.read_blocks, self._backend.write_blocks
        for sources, targets in self._chunks(step.swap_out):
            self._host[targets] = read(sources).cpu()
        for sources, targets in self._chunks(step.swap_in):
            write(targets, self._host[sources])
        for sources, targets in self._chunks(step.copy):
            write(targets, read(sources))

    def _chunks(self, pairs: BlockPairs) -> Iterator[tuple[list[int], list[int]]]:
        for start in range(0, len(pairs.sources), self._chunk):
            end = start + self._chunk
            yield pairs.sources[start:end], pairs.targets[start:end]
