"""Runs one DP group's planner on its step stream, through recoveries, updates and restarts."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import grpc

from stepring.async_client import AsyncClient, AsyncStepStream
from stepring.errors import StepringError
from stepring.scheduler.handover import HandoverPlanner
from stepring.scheduler.transfer_client import TransferClient
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
# A stream can end with these when the daemon dies, or holds on to this scheduler's last stream.
RETRYABLE = (
    Code.UNAVAILABLE,
    Code.ALREADY_EXISTS,
    Code.DEADLINE_EXCEEDED,
    Code.CANCELLED,
    Code.INTERNAL,
    Code.UNKNOWN,
)
# Of a Reclaim, which then leaves the epoch as it is, with no KV.
REFUSALS = (pb.CODE_INVALID_ARGUMENT, pb.CODE_FAILED_PRECONDITION)
WATCH_SECONDS = 1.0
# A request that may have caused a fault is not let onto other devices sooner than this.
LONG_OUTAGE = 10.0

log = logging.getLogger("stepring")


@dataclass(frozen=True)
class Options:
    name: str
    depth: int | None
    step_timeout: float
    reconnect_timeout: float
    recovery_timeout: float

    def overdue(self, down_for: float, unreachable_for: float, why: str) -> StepringError | None:
        """The error of requests that have waited for a daemon that long, if they have to fail."""
        for spent, limit in (
            (unreachable_for, self.reconnect_timeout),
            (down_for, self.recovery_timeout),
        ):
            if spent > limit:
                return StepringError(Code.UNAVAILABLE, f"gave up after {limit:g} s: {why}")
        return None


class Driver:
    def __init__(
        self,
        client: AsyncClient,
        dp_group: int,
        planner: HandoverPlanner,
        options: Options,
        on_lease: Callable[[pb.Info], None],
    ) -> None:
        self.planner = planner
        # The scheduler's drivers, and among them those whose groups fail together with this one.
        self.peers: Sequence[Driver] = [self]
        self.partners: Sequence[Driver] = [self]
        self.attempted = asyncio.Event()  # for its first lease
        self.is_up = False
        self.expected = 0  # requests whose images its workers are preparing
        self.awaits_weights = False  # the daemon is well, but gives no lease until it has them
        self.failure: StepringError | None = None
        self._client = client
        self.dp_group = dp_group
        self._options = options
        self._on_lease = on_lease
        self._wakeup = asyncio.Event()
        self._down_for = self._unreachable_for = 0.0
        self._exports: dict[int, int] = {}  # each one's request id, by its id on the stream
        self._logged_outage = self._draining = False

    @property
    def takes_requests(self) -> bool:
        return (self.is_up or self.awaits_weights) and not self.failure

    def add(self, *request: Any, **extras: Any) -> int:
        """Takes what the planner's does."""
        self._wakeup.set()
        return self.planner.add(*request, **extras)

    def abort(self, request_id: int) -> None:
        if self.planner.abort(request_id):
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
                self.attempted.set()
                await self._wait_until_served(why)
        except StepringError as error:
            self.stop(error)
        except Exception as error:
            self.stop(StepringError(Code.INTERNAL, f"the scheduler failed: {error!r}"))
            raise
        finally:
            self.attempted.set()

    async def _hold_lease(self) -> str:
        """Returns why it has ended, if that may pass."""
        stream = None
        try:
            async with self._client.open(self._options.name, self.dp_group) as stream:
                self.planner.adopt(await self._client.info())
                self._on_lease(self.planner.info)
                self.is_up, self.awaits_weights = True, False
                self.attempted.set()
                stream.on_end(self._wakeup.set)
                transfer_client = TransferClient(
                    self._client, self.dp_group, self.planner, self._wakeup.set
                )
                async with aclosing(transfer_client):
                    await self._drive(stream, transfer_client)
        except StepringError as error:
            if stream is None and error.code == Code.INVALID_ARGUMENT:
                self._migrate_to_a_lower_group()
            if error.code not in RETRYABLE or not (
                self.attempted.is_set() or await self._is_recovering(error)
            ):
                raise
            self.planner.lose_kv(error if error.code == Code.DEADLINE_EXCEEDED else None)
            return str(error)
        return self._why_draining

    @property
    def _why_draining(self) -> str:
        return "its weights are being replaced" if self.awaits_weights else "the daemon is stopping"

    async def _is_recovering(self, error: StepringError) -> bool:
        """A first lease is waited for only behind a recovery, which ends with no one's help."""
        recovering = (pb.STATE_RECOVERING, pb.STATE_READY)
        return error.code == Code.UNAVAILABLE and (await self._client.status()).state in recovering

    async def _drive(self, stream: AsyncStepStream, transfer_client: TransferClient) -> None:
        planner, self._exports, self._draining = self.planner, {}, False
        while not self.failure:
            self._wakeup.clear()
            await self._fill_pipeline(stream)
            transfer_client.poll(stream.epoch)
            if self._draining:
                planner.reject_prefills(self._why_draining)
            # An idle stream ends for an update, and the next request may name the new weights.
            if stream.in_flight or stream.has_ended:
                await self._take_response(stream)
            elif self._draining and not (planner.active or planner.leases):
                return
            else:
                await self._wakeup.wait()
        await self._discard_responses(stream)

    async def _fill_pipeline(self, stream: AsyncStepStream) -> None:
        planner = self.planner
        if planner.is_interrupted:
            # The KV waits, so a paused daemon need not be asked over and over for no one.
            if planner.active and not stream.in_flight:
                await stream.send(pb.Reclaim(), self._options.step_timeout)
        # A suspect runs alone on all the devices that it could take down.
        elif next((each for each in self.partners if each.planner.has_suspects), self) is self:
            each = self._options.depth or planner.depth
            depth = min(each * planner.busy_batches, planner.info.limits.max_steps_in_flight)
            while planner.steps_in_flight < depth and (messages := planner.plan()):
                for message in messages:
                    sent = await stream.send(message, self._options.step_timeout)
                    if isinstance(message, pb.Export):
                        self._exports[sent] = message.id

    async def _take_response(self, stream: AsyncStepStream) -> None:
        epoch, had_suspects = stream.epoch.number, self.planner.has_suspects
        response = await stream.receive(self._options.step_timeout)
        if not self._apply(response, epoch) or response.epoch.number != epoch:
            await self._recover(stream, response, epoch)
        if had_suspects:
            self._wake_partners()

    def _apply(self, response: pb.RunResponse, epoch: int) -> bool:
        """Returns False if its request has failed, and so must all behind it."""
        planner, outcome = self.planner, response.WhichOneof("outcome")
        if response.state == pb.STATE_DRAINING:
            self._draining, self.awaits_weights = True, response.weights_update
            planner.waiting.hold(queued_too=response.weights_update)
        elif self._draining and response.state == pb.STATE_READY:  # the update has failed
            self._draining = self.awaits_weights = False
            planner.waiting.release()
        export = self._exports.pop(response.id, None)
        if self.failure:
            return True
        if planner.is_interrupted and (outcome != "error" or response.error.code in REFUSALS):
            planner.reclaim(response.kept)
        elif outcome == "result":
            planner.apply(response.result)
            self._down_for, self._logged_outage = 0, False
        elif export and response.epoch.number == epoch:
            planner.on_exported(export, response)
        elif outcome == "error":
            return False
        return True

    async def _recover(self, stream: AsyncStepStream, response: pb.RunResponse, epoch: int) -> None:
        # Steps that had run before the fault may be answered after it.
        while stream.in_flight and not response.HasField("error"):
            self._apply(response := await stream.receive(self._options.step_timeout), epoch)
        errors = [response.error, *await self._discard_responses(stream)]
        if response.error.code in (pb.CODE_INVALID_ARGUMENT, pb.CODE_RESOURCE_EXHAUSTED):
            raise StepringError.from_proto(response.error)
        blame = next((each for each in errors if each.HasField("rank")), None)
        self.planner.interrupt(StepringError.from_proto(blame) if blame else None)
        self._wake_partners()
        why = next((each.message for each in errors if each.message), "it had a fault")
        await self._wait_until_served(why, has_lease=True)
        self.is_up = True

    async def _discard_responses(self, stream: AsyncStepStream) -> list[pb.Error]:
        timeout, self._exports = self._options.step_timeout, {}
        return [(await stream.receive(timeout)).error for _ in range(stream.in_flight)]

    async def _wait_until_served(self, why: str, has_lease: bool = False) -> None:
        """Requests move to a group that is up. Those that time out here fail."""
        self.is_up = served = False
        while not (served or self.failure):
            self._fail_over()
            self.planner.reject_prefills(why)
            if len(self.planner) and not self._logged_outage:
                self._logged_outage = True
                log.warning("waiting for DP group %d: %s", self.dp_group, why)
            started, heard = time.monotonic(), False
            try:
                async with (
                    asyncio.timeout(WATCH_SECONDS),
                    aclosing(self._client.events()) as events,
                ):
                    async for event in events:
                        heard, self.awaits_weights = True, event.weights_update
                        if served := _serves(event, self.dp_group, has_lease):
                            break
                        state = pb.State.Name(event.state).removeprefix("STATE_").lower()
                        why = f"{state}: {event.detail}"
                        why = self._why_draining if event.weights_update else why
            except TimeoutError:
                pass
            except StepringError as error:
                why, self.awaits_weights = str(error), False
            # A first event that says yes, to a request that is then refused, must not spin this.
            await asyncio.sleep(started + RETRY_SECONDS - time.monotonic())
            self._enforce_timeouts(time.monotonic() - started, heard, why)

    def _enforce_timeouts(self, seconds: float, heard: bool, why: str) -> None:
        # Time that this process spent frozen is not the daemon's fault.
        seconds = min(seconds, WATCH_SECONDS)
        busy = bool(len(self.planner))
        self._down_for = self._down_for + seconds if busy else 0
        self._unreachable_for = self._unreachable_for + seconds if busy and not heard else 0
        if error := self._options.overdue(self._down_for, self._unreachable_for, why):
            self.planner.fail_all(error)
            self._down_for = self._unreachable_for = 0

    def _fail_over(self) -> None:
        up = [peer for peer in self.peers if peer.is_up and not peer.failure]
        others = [peer for peer in up if peer not in self.partners]
        if others and not self.awaits_weights:
            self._migrate_requests(others, struck_too=self._down_for > LONG_OUTAGE)

    def _migrate_to_a_lower_group(self) -> None:
        """The daemon has come back with fewer groups. The target need not have noticed that yet."""
        if lower := [
            peer for peer in self.peers if peer.dp_group < self.dp_group and not peer.failure
        ]:
            self._migrate_requests(lower, struck_too=True)

    def _migrate_requests(self, targets: Sequence["Driver"], struck_too: bool) -> None:
        for request in self.planner.migrate_out(struck_too):
            target = min(targets, key=lambda peer: len(peer.planner))
            target.planner.migrate_in(request)
            target._wakeup.set()

    def _wake_partners(self) -> None:
        for driver in self.partners:
            driver._wakeup.set()


def _serves(event: pb.Event, dp_group: int, has_lease: bool) -> bool:
    if event.weights_update and not has_lease:
        return False
    if event.state == pb.STATE_RECOVERING:
        return dp_group not in event.recovering_groups
    # A draining daemon still recovers, and says so only by taking steps again.
    return event.state == pb.STATE_READY or (has_lease and event.state == pb.STATE_DRAINING)
