"""The one path of every call to the workers.

A call is written once, every rank answers it, and the first failure ends it. Ranks take a lane's
calls in order, so only the oldest has a running clock: waiting for its turn is not a call's fault.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Reply

MAX_PENDING = 1024


class CallError(Exception):
    def __init__(
        self,
        code: pb.Code.ValueType,
        message: str,
        ranks: Iterable[int] = (),
        kind: Failure.Kind.ValueType = Failure.KIND_UNSPECIFIED,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.ranks = tuple(ranks)  # those at fault
        self.kind = kind

    def as_proto(self) -> pb.Error:
        return pb.Error(code=self.code, message=str(self), rank=next(iter(self.ranks), None))


@dataclass(slots=True, eq=False)
class _Pending:
    call: Call
    answer: asyncio.Future[list[Reply]]
    on_error: Callable[[CallError], None] | None
    replies: dict[int, Reply] = field(default_factory=dict)


class Lane:
    """Knows nothing of the transport: that takes from `next_unsent` and gives to `deliver`."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._ranks = tuple(ranks)
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._unsent: deque[_Pending] = deque()
        self._has_unsent = asyncio.Event()
        self._clock: tuple[_Pending, asyncio.TimerHandle] | None = None
        self._broken: CallError | None = None

    def __len__(self) -> int:
        return len(self._pending)

    def call(
        self, call: Call, timeout: float, on_error: Callable[[CallError], None] | None = None
    ) -> asyncio.Future[list[Reply]]:
        """The future gives the replies in rank order, or a CallError.

        `on_error` runs at the moment of the failure, before any later call can be answered.
        """
        call.id, call.timeout = next(self._ids), timeout
        pending = _Pending(call, self._loop.create_future(), on_error)
        self._pending[call.id] = pending
        if self._broken:
            self._fail([pending], self._broken)
        elif len(self._pending) > MAX_PENDING:
            self._fail(
                [pending], CallError(pb.CODE_RESOURCE_EXHAUSTED, "too many calls are queued")
            )
        else:
            self._unsent.append(pending)
            self._has_unsent.set()
            self._restart_clock()
        return pending.answer

    async def next_unsent(self) -> Call:
        while not self._unsent:
            self._has_unsent.clear()
            await self._has_unsent.wait()
        return self._unsent.popleft().call

    def deliver(self, rank: int, reply: Reply) -> None:
        if (pending := self._pending.get(reply.id)) is None:
            return  # it came after its call had ended
        if reply.HasField("failure"):
            message = f"rank {rank}: {reply.failure.message}"
            self._fail([pending], CallError(pb.CODE_INTERNAL, message, [rank], reply.failure.kind))
            return
        pending.replies[rank] = reply
        if len(pending.replies) == len(self._ranks):
            del self._pending[reply.id]
            self._restart_clock()
            if not pending.answer.cancelled():
                pending.answer.set_result([pending.replies[rank] for rank in self._ranks])

    def fail_epoch(self, epoch: int, error: CallError) -> bool:
        """Ends the epoch's unanswered calls. Returns whether there were any."""
        calls = [each for each in self._pending.values() if each.call.epoch == epoch]
        self._fail(calls, error)
        return bool(calls)

    def fail_forever(self, error: CallError) -> None:
        self._broken = self._broken or error
        self._fail(list(self._pending.values()), error)

    def _fail(self, calls: list[_Pending], error: CallError) -> None:
        for pending in calls:
            del self._pending[pending.call.id]
            if not pending.answer.cancelled():
                pending.answer.set_exception(error)
                pending.answer.exception()  # a caller that has gone is no cause for a warning
        self._unsent = deque(each for each in self._unsent if each.call.id in self._pending)
        self._restart_clock()
        for pending in calls:
            if pending.on_error:
                pending.on_error(error)

    def _restart_clock(self) -> None:
        oldest = next(iter(self._pending.values()), None)
        if self._clock:
            if self._clock[0] is oldest:
                return
            self._clock[1].cancel()
            self._clock = None
        if oldest:
            self._clock = oldest, self._loop.call_later(oldest.call.timeout, self._expire, oldest)

    def _expire(self, pending: _Pending) -> None:
        late = [rank for rank in self._ranks if rank not in pending.replies]
        message = f"rank {', '.join(map(str, late))} did not answer in {pending.call.timeout:g} s"
        self._fail([pending], CallError(pb.CODE_DEADLINE_EXCEEDED, message, late))
