"""The one path of every call to the workers, on this node or another.

A call is written once, and every rank of the mesh answers it. Ranks take a lane's calls in order,
so only the oldest has a running clock: waiting for its turn is not a call's fault.
"""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from executor.transport.outlets import Outlet
from stepring.alarm import Alarm
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Reply

MAX_PENDING = 1024
# A rank sees a closed connection before its daemon sees the death that closed it.
CAUSE_DELAY = 0.5
# A slave's workers outlive a master, and may still owe replies to the one before.
_IDS = itertools.count(secrets.randbits(62) + 1)


class CallError(Exception):
    def __init__(
        self,
        code: pb.Code.ValueType,
        message: str,
        ranks: Iterable[int] = (),
        kind: Failure.Kind.ValueType = Failure.KIND_UNSPECIFIED,
        field: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.ranks = tuple(ranks)  # those at fault
        self.kind = kind
        self.field = field

    def as_proto(self) -> pb.Error:
        rank = next(iter(self.ranks), None)
        return pb.Error(code=self.code, message=str(self), field=self.field, rank=rank)


Outcomes = dict[int, Reply | CallError]


def raise_first(outcomes: Mapping[int, Reply | CallError]) -> dict[int, Reply]:
    """The replies, if all are. Otherwise it raises the lowest rank's error."""
    replies = {}
    for rank, outcome in sorted(outcomes.items()):
        if isinstance(outcome, CallError):
            raise outcome
        replies[rank] = outcome
    return replies


@dataclass(slots=True, eq=False)
class _Pending:
    call: Call
    # Gets every rank's outcome, or the error that ended the call.
    on_end: Callable[[Outcomes | CallError], None]
    hears_all: bool
    outcomes: Outcomes = field(default_factory=dict)


class Lane:
    """Calls leave through the outlets, and whoever reads a reply hands it to `deliver`."""

    def __init__(
        self, ranks: Iterable[int], outlets: Sequence[Outlet], absent: Mapping[int, CallError]
    ) -> None:
        """`absent` is a live view of the ranks that cannot answer, each with the reason."""
        self._ranks = tuple(ranks)
        self._outlets = outlets
        self._absent = absent
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, _Pending] = {}
        self._oldest: _Pending | None = None
        self._alarm = Alarm(self._expire)

    def send(
        self, call: Call, timeout: float, on_end: Callable[[Outcomes | CallError], None]
    ) -> None:
        """The first failure ends it. `on_end` runs before any later call can be answered."""
        self._send(_Pending(call, on_end, hears_all=False), timeout)

    async def call(self, call: Call, timeout: float) -> list[Reply]:
        """The replies in rank order. Raises the first failure."""
        outcomes = await self._await(call, timeout, hears_all=False)
        return [each for rank in self._ranks if isinstance(each := outcomes[rank], Reply)]

    async def poll(self, call: Call, timeout: float) -> Outcomes:
        """Each rank's own reply or error, whatever becomes of the others."""
        return await self._await(call, timeout, hears_all=True)

    def deliver(self, rank: int, reply: Reply) -> None:
        if (pending := self._pending.get(reply.id)) is None:
            return  # it came after its call had ended
        if not reply.HasField("failure"):
            self._record(pending, rank, reply)
            return
        message = f"rank {rank}: {reply.failure.message}"
        error = CallError(pb.CODE_INTERNAL, message, [rank], reply.failure.kind)
        if error.kind == Failure.KIND_NETWORK:
            self._loop.call_later(CAUSE_DELAY, self._record, pending, rank, error)
        else:
            self._record(pending, rank, error)

    @property
    def awaited(self) -> list[int]:
        """The ranks that have yet to answer the oldest call."""
        oldest = next(iter(self._pending.values()), None)
        return [rank for rank in self._ranks if oldest and rank not in oldest.outcomes]

    def depth(self, rank: int) -> int:
        """How many calls the rank has yet to answer."""
        return sum(rank not in pending.outcomes for pending in self._pending.values())

    def reset_clock(self) -> None:
        """Gives the oldest call its whole time anew."""
        self._oldest = None
        self._restart_clock()

    def give_up_on_absent(self) -> None:
        for pending in list(self._pending.values()):
            self._record_absent(pending)

    def fail_all(self, error: CallError) -> None:
        for pending in list(self._pending.values()):
            self._end(pending, error)

    async def _await(self, call: Call, timeout: float, hears_all: bool) -> Outcomes:
        ended: asyncio.Future[Outcomes | CallError] = self._loop.create_future()

        def on_end(result: Outcomes | CallError) -> None:
            if not ended.cancelled():
                ended.set_result(result)

        self._send(_Pending(call, on_end, hears_all), timeout)
        if isinstance(result := await ended, CallError):
            raise result
        return result

    def _send(self, pending: _Pending, timeout: float) -> None:
        if len(self._pending) >= MAX_PENDING:
            pending.on_end(CallError(pb.CODE_RESOURCE_EXHAUSTED, "too many calls are queued"))
            return
        call, id_ = pending.call, next(_IDS)
        call.id, call.timeout = id_, timeout
        self._pending[id_] = pending
        if self._absent:
            self._record_absent(pending)
        if id_ in self._pending:
            self._restart_clock()
            body = call.SerializeToString()
            for outlet in self._outlets:
                outlet.post(body)

    def _record_absent(self, pending: _Pending) -> None:
        for rank, why in list(self._absent.items()):
            if rank not in pending.outcomes:
                self._record(pending, rank, why)

    def _record(self, pending: _Pending, rank: int, outcome: Reply | CallError) -> None:
        if isinstance(outcome, CallError) and not pending.hears_all:
            self._end(pending, outcome)
            return
        # A rank that was given up on may be alive, and answer still.
        pending.outcomes.setdefault(rank, outcome)
        if len(pending.outcomes) == len(self._ranks):
            self._end(pending, pending.outcomes)

    def _end(self, pending: _Pending, result: Outcomes | CallError) -> None:
        if self._pending.pop(pending.call.id, None):
            self._restart_clock()
            pending.on_end(result)

    def _restart_clock(self) -> None:
        oldest = next(iter(self._pending.values()), None)
        if oldest is None:
            self._alarm.clear()
        elif oldest is not self._oldest:
            self._alarm.set(oldest.call.timeout)
        self._oldest = oldest

    def missed(self, seconds: float, *ranks: int) -> CallError:
        message = f"rank {', '.join(map(str, ranks))} did not answer in {seconds:g} s"
        return CallError(pb.CODE_DEADLINE_EXCEEDED, message, ranks)

    def _expire(self) -> None:
        pending = next(iter(self._pending.values()))
        missed = partial(self.missed, pending.call.timeout)
        late = [rank for rank in self._ranks if rank not in pending.outcomes]
        if pending.hears_all:
            self._end(pending, pending.outcomes | {rank: missed(rank) for rank in late})
        else:
            self._end(pending, missed(*late))
