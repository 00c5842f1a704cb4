"""Runs one DP group's planner on its step stream, through recoveries and restarts."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

import grpc

from stepring.async_client import AsyncClient, AsyncStepStream
from stepring.errors import StepringError
from stepring.ledger import RETRY_SECONDS
from stepring.scheduler.planner import Planner
from stepring.scheduler.request import Output
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
# A stream can end with these when the daemon dies, or holds on to this scheduler's last stream.
PASSING = (
    Code.UNAVAILABLE,
    Code.ALREADY_EXISTS,
    Code.DEADLINE_EXCEEDED,
    Code.CANCELLED,
    Code.INTERNAL,
    Code.UNKNOWN,
)
WATCH_SECONDS = 1.0

log = logging.getLogger("stepring")


@dataclass(frozen=True)
class Options:
    name: str
    depth: int
    step_timeout: float
    reconnect_timeout: float
    recovery_timeout: float


class Driver:
    def __init__(
        self, client: AsyncClient, dp_group: int, planner: Planner, options: Options
    ) -> None:
        self.planner = planner
        # The drivers of all the groups that fail together with this one, in order.
        self.partners: Sequence[Driver] = [self]
        self.opened: asyncio.Future[None] = asyncio.Future()
        self.failure: StepringError | None = None
        self._client = client
        self._group = dp_group
        self._options = options
        self._has_news = asyncio.Event()
        self._down_since: float | None = None
        self._busy_since = 0.0

    @property
    def is_down(self) -> bool:
        return self._down_since is not None

    def add(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling,
        deliver: Callable[[Output | StepringError], None],
    ) -> int:
        if not len(self.planner):
            self._busy_since = time.monotonic()
        self._has_news.set()
        return self.planner.add(prompt, sampling, deliver)

    def abort(self, request_id: int) -> None:
        self.planner.abort(request_id)
        self._wake_partners()

    def stop(self, error: StepringError) -> None:
        """Fails every request. `run` then returns, once the steps in flight are answered."""
        self.failure = self.failure or error
        self.planner.fail_all(error)
        self._wake_partners()

    async def run(self) -> None:
        try:
            while not self.failure:
                why = await self._hold_lease()
                self._go_down(why)
                await asyncio.sleep(RETRY_SECONDS)
                await self._wait_until_served(why)
        except StepringError as error:
            self.stop(error)
        except Exception as error:
            self.stop(StepringError(Code.INTERNAL, f"the scheduler failed: {error!r}"))
            raise
        finally:
            if not self.opened.done():
                self.opened.set_result(None)

    async def _hold_lease(self) -> str:
        """Returns why it has ended, if that may pass."""
        try:
            async with self._client.open(self._options.name, self._group) as stream:
                self.planner.adopt(await self._client.info())
                self._down_since = None
                if not self.opened.done():
                    self.opened.set_result(None)
                await self._drive(stream)
        except StepringError as error:
            if error.code not in PASSING or not (
                self.opened.done() or await self._will_open(error)
            ):
                raise
            self.planner.lose_kv(error if error.code == Code.DEADLINE_EXCEEDED else None)
            return str(error)
        return "the daemon is stopping"

    async def _will_open(self, error: StepringError) -> bool:
        """A first lease is waited for only behind a recovery, which ends with no one's help."""
        mending = (pb.STATE_RECOVERING, pb.STATE_READY)
        return error.code == Code.UNAVAILABLE and (await self._client.status()).state in mending

    async def _drive(self, stream: AsyncStepStream) -> None:
        draining = False
        while not self.failure:
            self._has_news.clear()
            await self._fill_pipeline(stream)
            if stream.in_flight:
                draining |= await self._take_response(stream) == pb.STATE_DRAINING
            elif draining:
                return
            else:
                await self._has_news.wait()
        await self._discard_responses(stream)

    async def _fill_pipeline(self, stream: AsyncStepStream) -> None:
        planner = self.planner
        # A suspect runs alone on all the devices that it could take down.
        if next((each for each in self.partners if each.planner.has_suspects), self) is self:
            depth = min(self._options.depth, planner.info.limits.max_steps_in_flight)
            while planner.steps_in_flight < depth and (messages := planner.plan()):
                for message in messages:
                    await stream.send(message, self._options.step_timeout)

    async def _take_response(self, stream: AsyncStepStream) -> pb.State.ValueType:
        epoch, had_suspects = stream.epoch.number, self.planner.has_suspects
        response = await stream.receive(self._options.step_timeout)
        if response.state == pb.STATE_DRAINING:
            self.planner.admit_no_newer()
        if response.HasField("result") and not self.failure:
            self.planner.apply(response.result)
        if response.epoch.number != epoch or response.HasField("error"):
            await self._recompute(stream, response)
        if had_suspects:
            self._wake_partners()
        return response.state

    async def _recompute(self, stream: AsyncStepStream, response: pb.RunResponse) -> None:
        errors = [response.error, *await self._discard_responses(stream)]
        if response.error.code in (pb.CODE_INVALID_ARGUMENT, pb.CODE_RESOURCE_EXHAUSTED):
            raise StepringError.from_proto(response.error)
        blame = next((each for each in errors if each.HasField("rank")), None)
        self.planner.lose_kv(StepringError.from_proto(blame) if blame else None)
        self._wake_partners()
        why = next((each.message for each in errors if each.message), "its KV was lost")
        self._go_down(why)
        await self._wait_until_served(why)
        self._down_since = None

    async def _discard_responses(self, stream: AsyncStepStream) -> list[pb.Error]:
        timeout = self._options.step_timeout
        return [(await stream.receive(timeout)).error for _ in range(stream.in_flight)]

    def _go_down(self, why: str) -> None:
        if self._down_since is None:
            self._down_since = time.monotonic()
            if len(self.planner):
                log.warning("waiting for DP group %d, to recompute: %s", self._group, why)

    async def _wait_until_served(self, why: str) -> None:
        """Requests that run out of patience fail, and later ones get their own."""
        options, heard_at = self._options, time.monotonic()
        while not self.failure:
            now = time.monotonic()
            for since, patience in (
                (heard_at, options.reconnect_timeout),
                (self._down_since or now, options.recovery_timeout),
            ):
                if now > max(since, self._busy_since) + patience:
                    error = StepringError(Code.UNAVAILABLE, f"gave up after {patience:g} s: {why}")
                    if not self.opened.done():
                        raise error
                    self.planner.fail_all(error)
            try:
                with suppress(TimeoutError):
                    async with (
                        asyncio.timeout(WATCH_SECONDS),
                        aclosing(self._client.events()) as events,
                    ):
                        async for event in events:
                            if _serves(event, self._group):
                                return
                            state = pb.State.Name(event.state).removeprefix("STATE_").lower()
                            heard_at, why = time.monotonic(), f"{state}: {event.detail}"
            except StepringError as error:
                why = str(error)
                await asyncio.sleep(RETRY_SECONDS)

    def _wake_partners(self) -> None:
        for driver in self.partners:
            driver._has_news.set()


def _serves(event: pb.Event, dp_group: int) -> bool:
    if event.state == pb.STATE_RECOVERING:
        return dp_group not in event.recovering_groups
    return event.state == pb.STATE_READY
