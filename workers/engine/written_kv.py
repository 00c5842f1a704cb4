"""How much of each KV block has been written in this epoch."""

from collections.abc import Iterable

from stepring.v1.executor_pb2 import KvInfo, Step
from workers.sequence import Row


class WrittenKv:
    """Counts each block's leading tokens, over all pools, so it is the same on every rank.

    A token's KV follows from those before it, so a write voids the rest of its block.
    """

    def __init__(self, kv: KvInfo) -> None:
        self.device = _zeros(kv.device_blocks)
        self.host = _zeros(kv.host_blocks)
        self._block_size = kv.block_size

    def clear(self) -> None:
        self.restore((bytes(self.device.nbytes), bytes(self.host.nbytes)))

    def snapshot(self) -> tuple[bytes, bytes]:
        return self.device.tobytes(), self.host.tobytes()

    def restore(self, snapshot: tuple[bytes, bytes]) -> None:
        self.device[:], self.host[:] = (memoryview(counts).cast("I") for counts in snapshot)

    def announce(self, rows: list[Row]) -> None:
        """Comes before each pass, for counts that must hold wherever that is broken off."""

    def leading_tokens(self, table: Iterable[int]) -> int:
        """How many tokens a block table holds before its first gap."""
        tokens = 0
        for count in map(self.device.__getitem__, table):
            tokens += count
            if count < self._block_size:
                break
        return tokens

    def write(self, table: list[int], start: int, end: int) -> None:
        """A row has computed these tokens, and its table holds all before them."""
        last, offset = divmod(end - 1, self._block_size)
        for block_id in table[start // self._block_size : last]:
            self.device[block_id] = self._block_size
        self.device[table[last]] = offset + 1

    def move(self, step: Step) -> None:
        for pairs, sources, targets in (
            (step.swap_out, self.device, self.host),
            (step.swap_in, self.host, self.device),
            (step.copy, self.device, self.device),
        ):
            for source, target in zip(pairs.sources, pairs.targets, strict=True):
                targets[target] = sources[source]


def _zeros(length: int) -> memoryview:
    return memoryview(bytearray(4 * length)).cast("I")
