"""Packs the requests of a mesh's DP groups into calls, so that groups in lockstep share passes.

A round goes out as soon as every group that has a step running has its next one here. So busy
groups pair up without leaving a device waiting, and an idle group holds up no one. With a single
group, every request goes out at once.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from executor.dispatch.histogram import RankTimes
from executor.dispatch.kept_kv import KeptKv
from executor.dispatch.lane import CallError, Lane, Outcomes
from stepring.channel import MAX_MESSAGE_BYTES
from stepring.v1.worker_pb2 import Call, KvCounts, Locks, PullNews, Reply


@dataclass(slots=True, eq=False)
class _Request:
    group: int
    epoch: int
    body: bytes
    passes: int  # 0 if it is no step
    locks: Locks | None
    pulls: PullNews | None
    reclaim: KvCounts | None
    answer: asyncio.Future[Reply]

    def fail(self, error: CallError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)
            self.answer.exception()  # a scheduler that has gone is no cause for a warning


class Batcher:
    def __init__(
        self,
        lane: Lane,
        leaders: list[int],
        timeout: float,
        on_error: Callable[[CallError, Call], None],
    ) -> None:
        """`leaders` has the rank of each group that answers for it."""
        self.steps_done = [0] * len(leaders)
        self.computed_tokens = [0] * len(leaders)
        self.sampled_tokens = [0] * len(leaders)
        self.drafted_tokens = [0] * len(leaders)
        self.accepted_tokens = [0] * len(leaders)
        self.non_finite_sequences = [0] * len(leaders)
        self.times: defaultdict[int, RankTimes] = defaultdict(RankTimes)
        self.in_flight = [0] * len(leaders)  # queued here, or sent
        self.kept = [KeptKv() for _ in leaders]
        self.last_answered = 0  # the id of the latest call that every rank has got through
        self._lane = lane
        self._leaders = leaders
        self._timeout = timeout
        self._on_error = on_error
        # Each stream's window bounds its queue.
        self._queues: dict[int, deque[_Request]] = {}
        self._running: set[_Request] = set()
        self.holds = 0

    def submit(
        self,
        group: int,
        epoch: int,
        body: bytes,
        passes: int,
        locks: Locks | None = None,
        pulls: PullNews | None = None,
        reclaim: KvCounts | None = None,
    ) -> asyncio.Future[Reply]:
        request = _Request(group, epoch, body, passes, locks, pulls, reclaim, asyncio.Future())
        self.kept[group].on_submitted(epoch)
        self._queues.setdefault(group, deque()).append(request)
        self.in_flight[group] += 1
        self._send_what_is_due()
        return request.answer

    def drop_queued(self, group: int, error: CallError) -> None:
        for request in self._queues.pop(group, ()):
            self.in_flight[group] -= 1
            request.fail(error)

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Sends nothing meanwhile, and a request that is not sent has no deadline running."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1
            self._send_what_is_due()

    def _send_what_is_due(self) -> None:
        while self._queues and not self.holds and (due := self._due()):
            call, size, passes, taken = Call(), 0, 0, []
            round_ = call.run
            for request in due:
                if (size := size + len(request.body)) > MAX_MESSAGE_BYTES:
                    break
                taken.append(self._take(request.group))
                round_.requests.add(
                    group=request.group,
                    epoch=request.epoch,
                    body=request.body,
                    locks=request.locks,
                    pulls=request.pulls,
                    reclaim=request.reclaim,
                )
                if request.passes:
                    passes = max(passes, request.passes)
                    self._running.add(request)
            round_.passes = passes
            self._lane.send(call, self._timeout, partial(self._finish, call, taken))

    def _due(self) -> list[_Request]:
        heads = [queue[0] for queue in self._queues.values()]
        if len(self._leaders) == 1 or (
            all(request.group in self._queues for request in self._running)
            and all(request.passes for request in heads)
        ):
            return heads
        return [request for request in heads if not request.passes]

    def _take(self, group: int) -> _Request:
        request = self._queues[group].popleft()
        if not self._queues[group]:
            del self._queues[group]
        return request

    def _finish(self, call: Call, requests: list[_Request], result: Outcomes | CallError) -> None:
        self._running.difference_update(requests)
        for request in requests:
            self.in_flight[request.group] -= 1
            reply = (
                result if isinstance(result, CallError) else result[self._leaders[request.group]]
            )
            if isinstance(reply, CallError):
                request.fail(reply)
            elif not request.answer.done():
                self.kept[request.group].on_answered(request.epoch)
                self.steps_done[request.group] += reply.stepped
                self.computed_tokens[request.group] += reply.computed_tokens
                self.sampled_tokens[request.group] += reply.sampled_tokens
                self.drafted_tokens[request.group] += reply.drafted_tokens
                self.accepted_tokens[request.group] += reply.accepted_tokens
                self.non_finite_sequences[request.group] += reply.non_finite_sequences
                request.answer.set_result(reply)
        if isinstance(result, CallError):
            self._on_error(result, call)
        else:
            self.last_answered = call.id
        self._send_what_is_due()
        if not isinstance(result, CallError):
            self._note_times(result)

    def _note_times(self, outcomes: Outcomes) -> None:
        for rank, reply in outcomes.items():
            if isinstance(reply, Reply) and reply.run_ns:
                times = self.times[rank]
                times.steps.observe(reply.run_ns / 1e9)
                times.waits.observe(reply.wait_ns / 1e9)
