"""Whether a DP group's ranks hold KV that its scheduler may reclaim, and how much."""

from array import array
from collections.abc import Iterable, Sequence

from executor.dispatch.lane import CallError
from stepring.v1.executor_pb2 import CODE_FAILED_PRECONDITION
from stepring.v1.worker_pb2 import KvCounts

UNUSED = "this stream had written nothing"


class KeptKv:
    """The ranks start an epoch with no KV, unless its first request is a Reclaim."""

    def __init__(self) -> None:
        self.reclaimed_tokens = 0
        self._offer = KvCounts(why_not=UNUSED)
        self._since: int | None = None  # the epoch that last started with none
        self._submitted = self._answered = 0  # the latest epochs of such requests
        self._doubtful: set[int] = set()  # blocks that pulls have written unknown to the ranks

    def forget(self, why: str = UNUSED) -> None:
        self._since, self._offer = None, KvCounts(why_not=why)

    def on_submitted(self, epoch: int) -> None:
        if epoch != self._submitted:
            self._since = self._submitted = epoch

    def on_answered(self, epoch: int) -> None:
        if epoch != self._answered:
            self._answered, self._doubtful = epoch, set()

    def doubt(self, block_ids: Iterable[int]) -> None:
        self._doubtful.update(block_ids)

    def offer(self, ranks: Sequence[KvCounts]) -> None:
        """Takes what each of the group's ranks has found after a fault."""
        if self._since is None or self._answered < self._since:
            self.forget()  # they hold another stream's KV, or what this one has given up
            return
        device = _least(each.device for each in ranks)
        for block_id in self._doubtful:
            device[block_id] = 0
        host = _least(each.host for each in ranks)
        self._offer = KvCounts(device=device.tobytes(), host=host.tobytes())

    def reclaim(self, epoch: int) -> KvCounts:
        if epoch == self._submitted:
            message = "reclaim: the epoch has begun without KV; send it ahead of any other request"
            raise CallError(CODE_FAILED_PRECONDITION, message)
        if self._offer.device:
            self._submitted = epoch
            self.reclaimed_tokens += sum(array("I", self._offer.device + self._offer.host))
        return self._offer


def _least(ranks: Iterable[bytes]) -> "array[int]":
    first, *others = (array("I", counts) for counts in set(ranks))
    return array("I", map(min, first, *others)) if others else first
