"""A DP group: who holds its lease, and which of their requests may run."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.tasks import Spawn
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Abandon, Call, Nothing, Reply

CONTROL_TIMEOUT = 5.0
DRAINED_AFTER_IDLE = 1.0
SKIP_NOTHING = 2**64 - 1


class DpGroup:
    def __init__(self, number: int, mesh: Mesh, lifecycle: Lifecycle, spawn: Spawn) -> None:
        self.number = number
        self.holder = ""
        self.vacant = asyncio.Event()
        self.vacant.set()
        self._index = mesh.dp_groups.index(number)
        self.epoch = mesh.epochs[self._index]
        self.mesh = mesh
        self.leases = mesh.leases[self._index]  # on blocks, for decode peers
        self.pulls = 0
        self.answered_at = 0.0  # its holder sets this
        self._kept = mesh.batcher.kept[self._index]
        self._lifecycle = lifecycle
        self._spawn = spawn
        self._reset: asyncio.Future[Reply] | None = None

    @property
    def state(self) -> pb.State.ValueType:
        state = self._lifecycle.state
        if state in (pb.STATE_READY, pb.STATE_RECOVERING):
            return pb.STATE_READY if self.mesh.is_healthy else pb.STATE_RECOVERING
        return state

    @property
    def in_flight(self) -> int:
        return self.mesh.batcher.in_flight[self._index]

    def status(self) -> pb.GroupStatus:
        return pb.GroupStatus(
            dp_group=self.number,
            epoch=self.epoch,
            scheduler=self.holder,
            steps=self.mesh.batcher.steps_done[self._index],
            computed_tokens=self.mesh.batcher.computed_tokens[self._index],
            sampled_tokens=self.mesh.batcher.sampled_tokens[self._index],
            drafted_tokens=self.mesh.batcher.drafted_tokens[self._index],
            accepted_tokens=self.mesh.batcher.accepted_tokens[self._index],
            non_finite_sequences=self.mesh.batcher.non_finite_sequences[self._index],
            requests_in_flight=self.in_flight,
            state=self.state,
            leases=len(self.leases.live),
            crash_loop=self.mesh.in_crash_loop,
            reclaimed_tokens=self._kept.reclaimed_tokens,
        )

    @contextmanager
    def lease(self, holder: str) -> Iterator[None]:
        self.holder = holder
        self.epoch.number += 1
        self._kept.forget()
        self.vacant.clear()
        log.info("a scheduler took the lease", scheduler=holder, **self._labels())
        try:
            yield
        finally:
            log.info("the lease ended", scheduler=holder, **self._labels())
            self.holder = ""
            self.vacant.set()
            self.leases.end_epoch()
            if self.state == pb.STATE_READY:
                self._drop_work()

    def submit(self, request: pb.RunRequest, raw: bytes) -> asyncio.Future[Reply]:
        """Hands the request's own bytes to the ranks, or raises the CallError that refuses it."""
        if (kind := request.WhichOneof("kind")) in (None, "open"):
            message = "after the Open, send a Step, a Cleanup, an Export or a Reclaim"
            raise CallError(pb.CODE_INVALID_ARGUMENT, message)
        self.require_epoch(request.epoch)
        if kind == "export":
            return self.leases.add(request.export)
        batcher, epoch = self.mesh.batcher, self.epoch.number
        if kind == "reclaim":
            return batcher.submit(self._index, epoch, b"", 0, reclaim=self._kept.reclaim(epoch))
        passes = self.mesh.most_passes(request.step) if kind == "step" else 0
        pulls = self.leases.pulled.take_news()
        answer = batcher.submit(self._index, epoch, raw, passes, pulls=pulls)
        if pulls:
            self.leases.pulled.on_sent(pulls, answer)
        return answer

    async def drained(self) -> None:
        """Waits until the daemon is stopping and the holder has had nothing to run for a while."""
        await self._lifecycle.stopping()
        # A holder that waits for a recovery is silent, and learns of the drain only now.
        self.answered_at = time.monotonic()
        over = self._lifecycle.over
        while not (over.is_set() or self._is_idle):
            with suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), DRAINED_AFTER_IDLE / 10)

    async def drained_for_weights(self) -> None:
        """Waits until the weights are to be replaced, and the holder has nothing left to finish."""
        async for _ in self._lifecycle.events():
            asked_at = None
            while self._lifecycle.now.weights_update:
                # After a fault, the holder needs a moment to add its sequences again.
                is_back = time.monotonic() > self.mesh.healthy_at + DRAINED_AFTER_IDLE
                now = self.answered_at, self.mesh.healthy_at
                if self.mesh.is_healthy and is_back and self._is_idle and asked_at != now:
                    asked_at = now
                    if not await self._has_sequences() and self._is_idle:
                        return
                await asyncio.sleep(DRAINED_AFTER_IDLE / 50)

    def require_healthy(self) -> None:
        if not self.mesh.is_healthy or self._lifecycle.state == pb.STATE_PAUSED:
            raise CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self._lifecycle}")

    def require_epoch(self, epoch: pb.Epoch) -> None:
        self.require_healthy()
        if epoch != self.epoch:
            raise CallError(
                pb.CODE_ABORTED,
                f"epoch {epoch.number} of boot {epoch.boot_id:x} is not the "
                f"current one, {self.epoch.number} of boot {self.epoch.boot_id:x}",
            )
        if not self.holder:
            raise CallError(pb.CODE_ABORTED, "the epoch's step stream has ended")

    @property
    def _is_idle(self) -> bool:
        is_quiet = time.monotonic() >= self.answered_at + DRAINED_AFTER_IDLE
        return is_quiet and not (self.in_flight or self.pulls or self.leases.live)

    async def _has_sequences(self) -> bool:
        """Or may have had them, if a rank does not say."""
        mesh = self.mesh
        outcomes = await mesh.send_or_fail(Call(count_sequences=Nothing()), mesh.step_timeout)
        own = outcomes if isinstance(outcomes, CallError) else outcomes[mesh.leaders[self._index]]
        return isinstance(own, CallError) or bool(own.users)

    def _drop_work(self) -> None:
        batcher = self.mesh.batcher
        batcher.drop_queued(self._index, CallError(pb.CODE_ABORTED, "its stream has ended"))
        # One at a time, or schedulers that come and go would pile them up behind a hang.
        resetting = self._reset is not None and not self._reset.done()
        if self.in_flight > resetting:
            self._spawn(self._skip_sent(self.epoch.number))
        if not resetting:
            self._reset = batcher.submit(self._index, self.epoch.number, b"", passes=0)

    async def _skip_sent(self, epoch: int) -> None:
        """Spares the devices the epoch's calls that are already in the ring."""
        control = self.mesh.control
        async with self.mesh.hold_lock:
            if not self.mesh.is_healthy:
                return
            abandon = Abandon(group=self._index, epoch=epoch, after=SKIP_NOTHING)
            # A rank that cannot answer here will miss its deadline on the step lane too.
            with suppress(CallError):
                replies = await control.call(Call(hold=Nothing()), CONTROL_TIMEOUT)
                abandon.after = max(reply.last_started for reply in replies)
            with suppress(CallError):
                await control.call(Call(abandon=abandon), CONTROL_TIMEOUT)
                log.info("the epoch's queued steps will be skipped", **self._labels(epoch))

    def _labels(self, epoch: int = 0) -> dict[str, int]:
        return {"dp_group": self.number, "epoch": epoch or self.epoch.number}


def serving(groups: Sequence[DpGroup]) -> list[DpGroup]:
    """Those that are healthy. Raises a CallError if there is none."""
    if not (healthy := [group for group in groups if group.mesh.is_healthy]):
        groups[0].require_healthy()
    return healthy
