"""The blocks that this rank has exported: no step may write them, and peers may read them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from stepring.v1.executor_pb2 import (
    CODE_FAILED_PRECONDITION,
    CODE_INVALID_ARGUMENT,
    CODE_NOT_FOUND,
    KvInfo,
)
from stepring.v1.peer_pb2 import Read
from stepring.v1.worker_pb2 import Locks
from workers.transfer import reshard
from workers.transfer.errors import TransferError
from workers.transfer.side_stream import SideStream


@dataclass(frozen=True)
class _Lease:
    block_ids: list[int]
    tokens: int


class Exports:
    """Only the main thread changes it."""

    def __init__(self, stream: SideStream) -> None:
        self.leased: Counter[int] = Counter()  # each block's number of leases
        self._stream = stream
        self._leases: dict[str, _Lease] = {}

    def lock(self, locks: Locks) -> None:
        """Peers get the handle by the reply, which waits for the passes that fill its blocks."""
        self._leases[locks.handle] = _Lease(list(locks.block_ids), locks.tokens)
        self.leased.update(locks.block_ids)

    def unlock(self, handles: Iterable[str]) -> None:
        for handle in handles:
            if lease := self._leases.pop(handle, None):
                self.leased.subtract(lease.block_ids)
                for block_id in lease.block_ids:
                    if not self.leased[block_id]:
                        del self.leased[block_id]

    def clear(self) -> None:
        self._leases.clear()
        self.leased.clear()

    def read(self, read: Read, kv: KvInfo) -> Tensor:
        """On any thread. Gives bytes on the host."""
        lease = self._find(read.handle)
        tokens = range(read.tokens.start, read.tokens.stop, read.tokens.step or 1)
        if not tokens or tokens.stop > lease.tokens:
            raise TransferError(CODE_INVALID_ARGUMENT, "those tokens were not exported")
        first, end = tokens.start // kv.block_size, math.ceil(tokens.stop / kv.block_size)
        blocks = self._stream.read_blocks(lease.block_ids[first:end])
        # Steps write them only after the unlock, so if it still holds, the copy is right.
        self._find(read.handle)
        layers, heads = (range(span.start, span.stop) for span in (read.layers, read.heads))
        if read.whole_blocks:
            if used := tokens.stop % kv.block_size:
                self._clear_tail(blocks[-1], kv, used)
            return reshard.pieces(blocks, kv, layers, heads).contiguous().flatten()
        return reshard.gather(blocks, kv, first, tokens, layers, heads)

    def _clear_tail(self, block: Tensor, kv: KvInfo, tokens: int) -> None:
        """Past its last token, a sequence's last block still has KV of whoever had it before."""
        if kv.layout.axes:
            reshard.clear_tail(block, kv, tokens)
        elif not self._stream.clear_tail(block, tokens):
            raise TransferError(
                CODE_FAILED_PRECONDITION,
                f"the unused end of a block cannot be cleared in the layout {kv.layout.packing}, "
                f"so end_token must be a multiple of {kv.block_size}",
            )

    def _find(self, handle: str) -> _Lease:
        if lease := self._leases.get(handle):
            return lease
        raise TransferError(CODE_NOT_FOUND, "the handle is stale: its lease ended during the pull")
