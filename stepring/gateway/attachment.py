"""A daemon as one of the gateway's upstreams, kept through the daemon's absences."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace

import grpc

from stepring import AsyncClient, Handover, Output, StepringError, Tls
from stepring.alarm import Alarm
from stepring.gateway.cards import cards_of
from stepring.gateway.host import Host
from stepring.gateway.instance import NOT_YET_ASKED, STATUS_TIMEOUT
from stepring.gateway.names import ModelCard
from stepring.gateway.orders import Orders
from stepring.gateway.pipe import CallPipe, Pipe, messages, over_socket
from stepring.gateway.routing import DRAINED, Job
from stepring.gateway.wire import read_handover, write_handover, write_job
from stepring.scheduler.usage import Usage
from stepring.v1 import executor_pb2 as pb
from stepring.v1.scheduling_pb2 import Answer, Order, Report, SchedulerState

Code = grpc.StatusCode
REATTACH_SECONDS = 0.25
LOOK_UP_TIMEOUT = 0.5
STREAMING_SECONDS = 1.0  # after its last output
# For a daemon that answers to be ready again. It is the scheduler's own.
RECOVERY_TIMEOUT = 600.0
MAX_LOGGED_PROBLEMS = 16  # of one outage

log = logging.getLogger("stepring")


class Attachment:
    """An `Upstream` while `run` runs."""

    _client: AsyncClient

    def __init__(self, address: str, tls: Tls | None = None) -> None:
        self.address = address
        self.cards: dict[str, ModelCard] = {}
        self.other_jobs = 0
        self._tls = tls
        self._orders: Orders | None = None  # from a scheduler's first report until it is lost
        self._problem = NOT_YET_ASKED
        self._state = SchedulerState()
        self._earlier = Usage()  # what the schedulers before this one have counted
        self._block_size = 0
        self._down_since = time.monotonic()
        self._logged_problems = {NOT_YET_ASKED}
        self._is_heard = False
        self._answered_at = 0.0
        self._is_late = False  # with a look-up, and so it gets none until its next report
        self._leaving = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return not self._problem

    @property
    def is_updating(self) -> bool:
        return self._state.is_updating

    @property
    def is_expected(self) -> bool:
        return self._is_heard and not self.is_up and self.down_for < RECOVERY_TIMEOUT

    @property
    def is_stopping(self) -> bool:
        return self._is_heard and self._state.is_stopping

    @property
    def is_idle(self) -> bool:
        return not self._orders

    @property
    def is_streaming(self) -> bool:
        return not self.is_idle and time.monotonic() < self._answered_at + STREAMING_SECONDS

    @property
    def down_for(self) -> float:
        return 0 if self.is_up else time.monotonic() - self._down_since

    @property
    def usage(self) -> Usage:
        now, earlier = self._state, self._earlier
        return Usage(
            now.running,
            now.waiting,
            now.kv_usage,
            earlier.prefix_queries + now.prefix_queries,
            earlier.prefix_hits + now.prefix_hits,
            earlier.preemptions + now.preemptions,
        )

    async def run(self) -> None:
        """Until `leave`, and then until the daemon has let go of it."""
        while not self._leaving.is_set():
            try:
                async with AsyncClient(self.address, self._tls) as self._client:
                    while not self._leaving.is_set():
                        await self._attach()
                        await self._pause()
            except StepringError as error:  # the certificate is being renewed, say
                self._note(str(error))
                await self._pause()

    def leave(self) -> None:
        self._leaving.set()
        if self._orders is not None:
            self._orders.leave()

    def evict(self) -> None:
        """Fails its jobs, so that they move."""
        if self._orders:
            self._orders.fail_all(self._unavailable())

    async def refresh(self) -> None:
        await self._ask(lambda: Order(refresh=True), STATUS_TIMEOUT)

    async def tokenizer(self) -> pb.Tokenizer:
        if self._orders is None:
            raise self._unavailable()
        return await self._client.tokenizer()

    async def cached_tokens(self, job: Job) -> int:
        if self._is_late or len(job.prompt) <= self._block_size:
            return 0
        bare = replace(job, sampling=pb.Sampling(), generated=(), images=())
        answer = await self._ask(lambda: Order(look_up=write_job(bare)), LOOK_UP_TIMEOUT)
        self._is_late = answer is None
        return answer.cached_tokens if answer else 0

    @asynccontextmanager
    async def prefill(self, job: Job) -> AsyncIterator[Handover | None]:
        if self._orders is None:
            yield None
            return
        with self._orders.asking(lambda: Order(prefill=write_job(job)), holds=True) as reply:
            answer = await reply
            if isinstance(answer, StepringError):
                yield Handover(failure=f"prefill failed: {answer}")
            elif answer.HasField("handover"):
                yield replace(read_handover(answer.handover), peer=self.address)
            else:
                yield None

    async def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]:
        if self._orders is None:
            raise self._unavailable()
        with self._orders.streaming(
            lambda: Order(
                generate=write_job(job), handover=write_handover(handover) if handover else None
            )
        ) as outputs:
            while isinstance(output := await outputs.get(), Output):
                yield output
                if output.finish_reason:
                    return
        if output.code == Code.UNAVAILABLE and self.is_stopping:
            output.field = DRAINED
        raise output

    async def _ask(self, make: Callable[[], Order], timeout: float) -> Answer | None:
        if self._orders is not None:
            with suppress(TimeoutError), self._orders.asking(make) as reply:
                async with asyncio.timeout(timeout):
                    answer = await reply
                return answer if isinstance(answer, Answer) else None
        return None

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._leaving.wait(), REATTACH_SECONDS)

    async def _attach(self) -> None:
        try:
            with closing(CallPipe(self._client)) as pipe:
                await self._follow(pipe)
        except StepringError as error:
            if error.code == Code.UNIMPLEMENTED:
                await self._host_here()
            else:
                self._note(str(error).removeprefix(f"{self.address}: "))

    async def _host_here(self) -> None:
        """A daemon of 0.1.0 runs no scheduler, so it takes one gateway, which brings its own."""

        async def host(end: socket.socket) -> None:
            async with over_socket(end) as pipe:
                await Host(self._client, f"stepring gateway (pid {os.getpid()})").serve(pipe)

        ours, theirs = socket.socketpair()
        async with asyncio.TaskGroup() as group, over_socket(ours) as pipe:
            group.create_task(host(theirs))
            await self._follow(pipe)

    async def _follow(self, pipe: Pipe) -> None:
        """Orders wait for the first report, since gRPC hides a refusal that overtakes a write."""
        orders, silence = Orders(pipe), Alarm(self._note_silence)
        sending = asyncio.create_task(orders.keep_sending())
        try:
            async for message in messages(pipe):
                report = Report.FromString(message)
                self._orders, self._is_heard, self._is_late = orders, True, False
                self.other_jobs = report.other_jobs
                silence.set(STATUS_TIMEOUT)  # the next state may be far behind in the stream
                if report.ids:
                    self._answered_at = time.monotonic()
                if report.HasField("state"):
                    self._take(report.state)
                    if self._leaving.is_set():
                        orders.leave()
                orders.deliver(report)
        finally:
            silence.close()
            sending.cancel()
            if self._orders is not None:
                self._lose(orders)
            await asyncio.wait([sending])

    def _take(self, state: SchedulerState) -> None:
        if state.info.HasField("model"):
            self.cards = cards_of(state.info, state.boot_id)
            self._block_size = state.info.kv.block_size
        self._note(state.problem)
        self._state = state

    def _lose(self, orders: Orders) -> None:
        was_stopping = self._state.is_stopping
        self._note("the daemon has stopped" if was_stopping else "the connection was lost")
        self._earlier, self._state = self.usage, SchedulerState()
        self._orders, self._is_heard, self.other_jobs = None, False, 0
        orders.fail_all(self._unavailable(DRAINED if was_stopping else ""))

    def _note_silence(self) -> None:
        self._is_heard = False
        self._note(f"it has been silent for {STATUS_TIMEOUT:g} s")

    def _note(self, problem: str) -> None:
        logged = self._logged_problems
        if problem and self.is_up:
            self._down_since = time.monotonic()
        elif not (problem or self.is_up):
            log.info("%s is up, with %s", self.address, ", ".join(self.cards))
            self._logged_problems = {NOT_YET_ASKED}
        is_news = problem not in logged and len(logged) < MAX_LOGGED_PROBLEMS
        if problem and is_news and not self._leaving.is_set():
            logged.add(problem)
            log.warning("%s is down: %s", self.address, problem)
        self._problem = problem

    def _unavailable(self, field: str = "") -> StepringError:
        return StepringError(Code.UNAVAILABLE, f"{self.address}: {self._problem}", field)
