"""A scheduler's side of one gateway: carries out its orders, and reports once for each step."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import asdict, replace

import grpc
from google.protobuf.message import DecodeError

from stepring import Handover, StepringError
from stepring.gateway.instance import Instance
from stepring.gateway.pipe import Pipe, framed, messages
from stepring.gateway.routing import Job
from stepring.gateway.wire import read_handover, read_job, write_error, write_handover, write_output
from stepring.scheduler.usage import Usage
from stepring.v1 import executor_pb2 as pb
from stepring.v1.scheduling_pb2 import Answer, Order, Report, SchedulerState

Code = grpc.StatusCode
WITH_JOB = ("generate", "prefill", "look_up")
MAX_ORDER_BYTES = 256 << 20  # well over what a gateway's limits let a job and its handover be
TICK_SECONDS = 0.1
TICKS_PER_STATE = 5  # which also tells the gateway that this process lives
# Past either, a gateway that is behind leaves its outputs in their requests' queues.
MAX_UNSENT_ANSWERS, MAX_UNSENT_BYTES = 1 << 16, 1 << 20
MAX_LOGGED_ID = 128
# The client's mistakes, and what the gateway answers by trying another daemon.
UNREMARKABLE = (Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE, Code.NOT_FOUND, Code.UNAVAILABLE)

log = logging.getLogger("stepring.requests")


class Session:
    def __init__(self, pipe: Pipe, instance: Instance, sessions: Collection["Session"]) -> None:
        """`sessions` are all that share the instance."""
        self.jobs = 0
        self._pipe = pipe
        self._instance = instance
        self._sessions = sessions
        self._usage = Usage()
        self._last_images: tuple[bytes, ...] = ()
        self._orders: dict[int, asyncio.Task[None]] = {}
        self._report, self._answer_bytes = Report(), 0
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_state_due = True
        self._told_info = pb.Info()
        self._told_availability: tuple[str, bool, bool] | None = None
        self._told_other_jobs = 0

    async def serve(self) -> None:
        """Until the gateway has gone. Its jobs end with it."""
        async with asyncio.TaskGroup() as group:
            own = group.create_task(self._keep_reporting()), group.create_task(self._tick())
            try:
                async for message in messages(self._pipe, MAX_ORDER_BYTES):
                    order = Order.FromString(message)
                    if not (order.end or order.id in self._orders):
                        self._start(order, group)
                    elif task := self._orders.get(order.id):
                        task.cancel()
            except DecodeError as error:
                log.warning("dropped a gateway that sent no valid order: %s", error)
            for task in (*own, *self._orders.values()):
                task.cancel()

    async def report(self) -> None:
        """Sends what there is to say, if anything."""
        report, self._report, self._answer_bytes = self._report, Report(), 0
        self._has_room.set()
        instance = self._instance
        availability = instance.problem, instance.is_updating, instance.is_stopping
        is_due = self._is_state_due or instance.info is not self._told_info
        if is_due or availability != self._told_availability:
            self._told_availability, self._is_state_due = availability, False
            report.state.CopyFrom(self._state())
        report.other_jobs = sum(each.jobs for each in self._sessions) - self.jobs
        if report.ids or report.HasField("state") or report.other_jobs != self._told_other_jobs:
            self._told_other_jobs = report.other_jobs
            await self._pipe.write(framed(report))

    async def _keep_reporting(self) -> None:
        """A step wakes all of its requests in one round of the loop, and they wake this after."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            await self.report()

    async def _tick(self) -> None:
        while True:
            self._is_state_due = True
            for _ in range(TICKS_PER_STATE):
                self._has_news.set()
                await asyncio.sleep(TICK_SECONDS)

    def _state(self) -> SchedulerState:
        instance, usage = self._instance, self._usage
        instance.measure(usage)
        usage.waiting = max(0, self.jobs - usage.running)
        info = None if instance.info is self._told_info else instance.info
        self._told_info = instance.info
        return SchedulerState(
            problem=instance.problem,
            is_updating=instance.is_updating,
            is_stopping=instance.is_stopping,
            info=info,
            boot_id=instance.boot_id,
            **asdict(usage),
        )

    def _start(self, order: Order, group: asyncio.TaskGroup) -> None:
        id_, kind = order.id, order.WhichOneof("kind")
        job = self._sharing_images(read_job(getattr(order, kind))) if kind in WITH_JOB else None
        handover = read_handover(order.handover) if order.HasField("handover") else None
        self._orders[id_] = task = group.create_task(self._carry_out(id_, kind, job, handover))
        task.add_done_callback(lambda _: self._orders.pop(id_, None))

    def _sharing_images(self, job: Job) -> Job:
        """A request's choices have the same ones, and each brings its copy."""
        if job.images and job.images != self._last_images:
            self._last_images = job.images
        return replace(job, images=self._last_images) if job.images else job

    async def _carry_out(
        self, id_: int, kind: str | None, job: Job | None, handover: Handover | None
    ) -> None:
        request = job.request_id[:MAX_LOGGED_ID] if job else ""
        if job and kind != "look_up":
            log.debug("%s for request %a: %d prompt tokens", kind, request, len(job.prompt))
        try:
            if job and kind == "generate":
                await self._generate(id_, job, handover)
            elif job and kind == "prefill":
                await self._prefill(id_, job)
            elif job:
                self._answer(id_, Answer(cached_tokens=self._instance.cached_tokens(job)))
            elif kind == "refresh":
                await self._instance.refresh()
                self._is_state_due = True
                self._answer(id_, Answer())
            else:
                message = "the daemon is too old for what the gateway has asked of it"
                raise StepringError(Code.UNIMPLEMENTED, message)
        except StepringError as error:
            if job and error.code not in UNREMARKABLE:  # its message may quote the request
                log.warning("request %a has failed with %s", request, error.code.name)
            self._answer(id_, Answer(failure=write_error(error)))
        except Exception:  # a bug, which must not take down the jobs of every gateway
            log.exception("request %a has failed", request)
            failure = StepringError(
                Code.INTERNAL, "the scheduler failed; the daemon's log says why"
            )
            self._answer(id_, Answer(failure=write_error(failure)))

    async def _generate(self, id_: int, job: Job, handover: Handover | None) -> None:
        is_first = True
        with self._counted():
            async with aclosing(self._instance.generate(job, handover, self._usage)) as outputs:
                async for output in outputs:
                    while self._is_full:
                        self._has_room.clear()
                        await self._has_room.wait()
                    if is_first or output.logprobs or output.finish_reason:
                        self._answer(id_, Answer(output=write_output(output)))
                        is_first = False
                    else:
                        self._report.token_ids.extend(output.token_ids)
                        self._add_row(id_, len(output.token_ids))

    async def _prefill(self, id_: int, job: Job) -> None:
        async with AsyncExitStack() as hold:
            with self._counted():
                holding = self._instance.prefill(job, self._usage)
                handover = await hold.enter_async_context(holding)
            self._answer(id_, Answer(handover=write_handover(handover) if handover else None))
            await asyncio.Future()  # the gateway ends the order, or else its own end does

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if self._instance.is_stopping:  # the scheduler would keep it for a daemon that never comes
            raise StepringError(Code.UNAVAILABLE, "the daemon is stopping")
        self.jobs += 1
        try:
            yield
        finally:
            self.jobs -= 1

    @property
    def _is_full(self) -> bool:
        return len(self._report.ids) > MAX_UNSENT_ANSWERS or self._answer_bytes > MAX_UNSENT_BYTES

    def _answer(self, order_id: int, answer: Answer) -> None:
        self._report.answers.append(data := answer.SerializeToString())
        self._answer_bytes += len(data)
        self._add_row(order_id, 0)

    def _add_row(self, order_id: int, tokens: int) -> None:
        self._report.ids.append(order_id)
        self._report.token_counts.append(tokens)
        self._has_news.set()
