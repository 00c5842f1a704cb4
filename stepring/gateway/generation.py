"""Runs a request's choices, and sends their answer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace

from starlette.types import Scope, Send

from stepring import Output, StepringError
from stepring.gateway.choice import Delta, WholeChoice
from stepring.gateway.exchange import Exchange
from stepring.gateway.http import EventStream, first_error, send_json, status_of
from stepring.gateway.metrics import Metrics
from stepring.gateway.model_metrics import ChoiceMeter
from stepring.gateway.pacing import Pacer
from stepring.gateway.protocol import Plan
from stepring.gateway.routing import Job, Router, needs_other_weights

Emit = Callable[[Delta], Awaitable[None]]


@dataclass(frozen=True)
class Shared:
    """What all generations of a gateway have in common."""

    router: Router
    metrics: Metrics
    until_given_up: Callable[[], AbstractAsyncContextManager[None]]
    # A line for each kind of work, so that what is quick is never behind what is slow.
    starts: Pacer = field(default_factory=Pacer)
    plain_tokens: Pacer = field(default_factory=Pacer)
    other_tokens: Pacer = field(default_factory=Pacer)
    whole_answers: Pacer = field(default_factory=Pacer)


class Generation:
    def __init__(self, shared: Shared, plan: Plan, scope: Scope) -> None:
        self._shared = shared
        self._plan = plan
        self._scope = scope
        self._exchange = Exchange.of(scope)
        self._exchange.prompt_tokens = plan.reply.prompt_tokens
        self._weights = ""  # of the first choice to answer, which all the others must have

    async def answer(self, send: Send) -> None:
        if self._plan.is_streamed:
            await self._stream(EventStream(self._scope, send))
        else:
            await self._send_whole(send)

    async def _send_whole(self, send: Send) -> None:
        try:
            choices = await self._collect()
        except StepringError as error:
            if not needs_other_weights(error):
                raise
            self._weights = ""  # those are gone, and the client has seen nothing of them
            choices = await self._collect()
        fragments = self._plan.reply.whole(choice.take() for choice in choices)
        await send_json(send, fragments, self._shared.whole_answers)

    async def _collect(self) -> list[WholeChoice]:
        choices = [WholeChoice(index) for index in range(len(self._plan.jobs))]

        async def collect(delta: Delta) -> None:
            choices[delta.index].add(delta)

        await self._run(collect)
        return choices

    async def _stream(self, events: EventStream) -> None:
        reply = self._plan.reply
        try:
            await self._run(lambda delta: events.send(reply.chunk(delta)))
        except StepringError as error:
            if not events.has_begun:
                raise
            self._exchange.fail(error)
            await events.end(error)
            return
        if self._plan.streams_usage:
            await events.send(reply.usage_chunk())
        await events.end()

    async def _run(self, emit: Emit) -> None:
        jobs, exchange = self._plan.jobs, self._exchange
        model = self._shared.metrics.of(jobs[0].model)
        exchange.choices = [ChoiceMeter(model, exchange.arrived, len(job.prompt)) for job in jobs]
        ending = "abort"
        try:
            await self._run_together(emit)
        except Exception as error:
            ending = "error" if status_of(error) >= 500 else ""  # one that is refused never ran
            raise
        finally:
            for meter in exchange.choices if ending else ():
                meter.cut_off(ending)

    async def _run_together(self, emit: Emit) -> None:
        # Until every choice has been taken, a wrong prompt must still be able to get a 400.
        all_started = asyncio.Event()
        one_in_line = asyncio.Lock()  # other requests start between this one's choices
        try:
            async with self._shared.until_given_up(), first_error(), asyncio.TaskGroup() as group:
                for index in range(len(self._plan.jobs)):
                    group.create_task(self._run_choice(index, emit, one_in_line, all_started))
        except StepringError as error:
            if not error.field.startswith("sampling.grammar"):
                raise
            field = self._plan.grammar_field
            raise StepringError(error.code, f"{field}: {error}", field) from None

    async def _run_choice(
        self, index: int, emit: Emit, one_in_line: asyncio.Lock, all_started: asyncio.Event
    ) -> None:
        jobs, shared = self._plan.jobs, self._shared
        async with one_in_line:
            await shared.starts.turn()
        if index == len(jobs) - 1:
            # If this choice is refused, the others are cancelled before they have woken.
            asyncio.get_running_loop().call_soon(all_started.set)
        job = replace(jobs[index], request_id=self._exchange.id)
        choice = self._plan.reading.begin(index, job)
        is_plain = len(jobs) == 1 and not job.sampling.HasField("logprobs")
        pacer = shared.plain_tokens if is_plain else shared.other_tokens
        async with AsyncExitStack() as stack:
            output, outputs = await self._start(job, stack)
            await all_started.wait()
            meter = self._exchange.choices[index]
            if output.image_tokens:  # only the daemon knows them
                tokens = len(job.prompt) + output.image_tokens
                self._plan.reply.prompt_tokens = self._exchange.prompt_tokens = tokens
                meter.prompt_tokens = tokens
            meter.begin()
            for delta in choice.before(output):
                await shared.other_tokens.turn()
                await emit(delta)
                if delta.finish_reason:
                    return meter.finish(delta.finish_reason)
            while True:
                if not pacer.try_turn():
                    await pacer.turn()
                delta = choice.take(output)
                meter.add(delta.token_count)
                await emit(delta)
                if delta.finish_reason:
                    return meter.finish(delta.finish_reason)
                output = await anext(outputs)

    async def _start(self, job: Job, stack: AsyncExitStack) -> tuple[Output, AsyncIterator[Output]]:
        """Its first output, and the rest. It starts again if other weights have answered it."""
        while True:
            outputs = await stack.enter_async_context(aclosing(self._shared.router.generate(job)))
            first = await anext(outputs)
            self._weights = self._weights or first.weights_fingerprint
            if job.weights or first.weights_fingerprint == self._weights:
                return first, outputs
            await outputs.aclose()
            job = replace(job, weights=self._weights)
