"""Makes the KvTransfer calls that a planner is waiting for, beside its step stream."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.handover import HandoverPlanner, Pull
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb


class TransferClient:
    """Lives as long as one step stream."""

    def __init__(
        self, client: AsyncClient, dp_group: int, planner: HandoverPlanner, wake: Callable[[], None]
    ) -> None:
        self._client = client
        self._group = dp_group
        self._planner = planner
        self._wake = wake
        self._tasks: set[asyncio.Task[None]] = set()
        self._watched = pb.Epoch()
        self._lost_pull: StepringError | None = None

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def poll(self, current: pb.Epoch) -> None:
        """Raises if the stream must end, because a rank may still be writing for a lost pull."""
        if self._lost_pull:
            raise self._lost_pull
        planner = self._planner
        if not (planner.leases or planner.pulls):
            return
        epoch = pb.Epoch(boot_id=current.boot_id, number=current.number)
        if planner.leases and self._watched != epoch:
            self._watched = epoch
            self._spawn(self._watch(epoch))
        if handles := planner.take_releases():
            self._spawn(self._release(handles))
        for pull in planner.take_due_pulls():
            self._spawn(self._pull(epoch, pull))

    def _spawn(self, job: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(job))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._wake())

    async def _watch(self, epoch: pb.Epoch) -> None:
        with suppress(StepringError):
            async with aclosing(self._client.lease_events(epoch, self._group)) as events:
                async for event in events:
                    self._planner.on_lease_end(event.id)
                    self._wake()
        await asyncio.sleep(RETRY_SECONDS)
        if self._watched == epoch:
            # With every block on lease there is no step to send, and so no word of a new epoch.
            self._planner.ask_for_the_epoch()
            self._watched = pb.Epoch()

    async def _release(self, handles: list[str]) -> None:
        with suppress(StepringError):  # they expire by themselves
            await self._client.release(handles)

    async def _pull(self, epoch: pb.Epoch, pull: Pull) -> None:
        try:
            # Each time: the daemon may have restarted, or dropped the link.
            await self._client.link(pull.item.peer)
        except StepringError as error:
            self._planner.on_pulled(pull, str(error))
            return
        try:
            (result,) = await self._client.pull(epoch, [pull.item], self._group)
        except StepringError as error:
            self._lost_pull = StepringError(
                grpc.StatusCode.UNAVAILABLE, f"a pull was lost: {error}"
            )
        else:
            self._planner.on_pulled(pull, result.error.message or None)
