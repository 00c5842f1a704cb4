"""A DP group: who holds it, its epoch, and what becomes of its steps when one fails."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from executor.diagnosis import diagnose
from executor.errors import Fault
from executor.lane import CallError
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.pool import Pool
from executor.settings import Settings
from executor.tasks import Spawn
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Nothing, Reply

BOOT_ID = secrets.randbits(64)
CONTROL_TIMEOUT = 5.0
SKIP_NOTHING = 2**64 - 1


class Group:
    def __init__(self, pool: Pool, lifecycle: Lifecycle, settings: Settings, spawn: Spawn) -> None:
        self.epoch = pb.Epoch(boot_id=BOOT_ID)
        self.holder = ""
        self.steps_done = 0
        self.vacant = asyncio.Event()
        self.vacant.set()
        self._pool = pool
        self._lifecycle = lifecycle
        self._settings = settings
        self._spawn = spawn
        self._reset: asyncio.Future[list[Reply]] | None = None
        self._abandoning = asyncio.Lock()

    @property
    def in_flight(self) -> int:
        return len(self._pool.steps)

    @contextmanager
    def lease(self, holder: str) -> Iterator[None]:
        self.holder = holder
        self.epoch.number += 1
        self.vacant.clear()
        log.info("a scheduler took the lease", scheduler=holder, epoch=self.epoch.number)
        try:
            yield
        finally:
            log.info("the lease ended", scheduler=holder, epoch=self.epoch.number)
            self.holder = ""
            self.vacant.set()
            if self._lifecycle.state == pb.STATE_READY:
                self._drop_work("its stream has ended")
                # One at a time, or schedulers that come and go would pile them up behind a hang.
                if self._reset is None or self._reset.done():
                    self._reset = self._call(Call(reset=Nothing()))

    def submit(self, request: pb.RunRequest, raw: bytes) -> asyncio.Future[list[Reply]]:
        """Hands the request's own bytes to the ranks, or raises the CallError that refuses it."""
        if request.WhichOneof("kind") not in ("step", "cleanup"):
            raise CallError(pb.CODE_INVALID_ARGUMENT, "after the Open, send a Step or a Cleanup")
        if self._lifecycle.over.is_set() or self._lifecycle.state == pb.STATE_RECOVERING:
            raise CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self._lifecycle}")
        if request.epoch != self.epoch:
            raise CallError(
                pb.CODE_ABORTED,
                f"epoch {request.epoch.number} of boot {request.epoch.boot_id:x} is not the "
                f"current one, {self.epoch.number} of boot {BOOT_ID:x}",
            )
        return self._call(Call(epoch=self.epoch.number, run=raw))

    def _call(self, call: Call) -> asyncio.Future[list[Reply]]:
        return self._pool.steps.call(call, self._settings.step_timeout, self._on_error)

    def _on_error(self, error: CallError) -> None:
        if error.code not in (pb.CODE_INTERNAL, pb.CODE_DEADLINE_EXCEEDED):
            return
        self._drop_work(f"a request before it failed: {error}")
        self.epoch.number += 1
        if error.kind == Failure.KIND_DEVICE or self._lifecycle.state == pb.STATE_DRAINING:
            self._lifecycle.fail(Fault(str(error)))
        elif self._lifecycle.move(pb.STATE_RECOVERING, str(error)):
            self._spawn(self._recover(error))

    def _drop_work(self, why: str) -> None:
        error = CallError(pb.CODE_ABORTED, f"the request was dropped, as {why}")
        if self._pool.steps.fail_epoch(self.epoch.number, error):
            self._spawn(self._skip_queued(self.epoch.number))

    async def _skip_queued(self, epoch: int) -> None:
        """Spares the devices the epoch's calls that are already in the ring."""
        async with self._abandoning:
            after = SKIP_NOTHING
            # A rank that cannot answer here will miss its deadline on the step lane too.
            with suppress(CallError):
                replies = await self._pool.control.call(Call(hold=Nothing()), CONTROL_TIMEOUT)
                after = max(reply.last_started for reply in replies)
            with suppress(CallError):
                await self._pool.control.call(Call(epoch=epoch, abandon=after), CONTROL_TIMEOUT)
                log.info("the epoch's queued steps will be skipped", epoch=epoch)

    async def _recover(self, error: CallError) -> None:
        """The ranks are sound again once all of them have reached a call behind the failed one."""
        if error.code == pb.CODE_DEADLINE_EXCEEDED:
            await asyncio.gather(*(diagnose(self._pool.workers[rank]) for rank in error.ranks))
        try:
            await self._pool.steps.call(Call(reset=Nothing()), self._settings.fault_grace)
        except CallError as late:
            self._lifecycle.fail(Fault(f"{error}; after that, {late}"))
        else:
            self._pool.mark_all(pb.WORKER_STATE_READY)
            self._lifecycle.move(pb.STATE_READY)
