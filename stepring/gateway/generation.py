"""Runs a request's choices, and sends their answer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field

from starlette.types import Send

from stepring import StepringError, TextCodec
from stepring.gateway.choice import Choice, Delta, WholeChoice
from stepring.gateway.http import EventStream, first_error, send_json
from stepring.gateway.pacing import Pacer
from stepring.gateway.responses import ResponseBuilder
from stepring.gateway.routing import Job, Router

Emit = Callable[[Delta], Awaitable[None]]


@dataclass(frozen=True)
class Shared:
    """What all generations of a gateway have in common."""

    router: Router
    until_given_up: Callable[[], AbstractAsyncContextManager[None]]
    # A line for each kind of work, so that what is quick is never behind what is slow.
    starts: Pacer = field(default_factory=Pacer)
    plain_tokens: Pacer = field(default_factory=Pacer)
    other_tokens: Pacer = field(default_factory=Pacer)
    whole_answers: Pacer = field(default_factory=Pacer)


@dataclass(frozen=True)
class Generation:
    """All that is kept of a request while it runs."""

    shared: Shared
    jobs: list[Job]
    codec: TextCodec
    stops: Sequence[str]
    reply: ResponseBuilder
    is_streamed: bool
    streams_usage: bool

    async def answer(self, send: Send) -> None:
        await (self._stream(EventStream(send)) if self.is_streamed else self._send_whole(send))

    async def _send_whole(self, send: Send) -> None:
        choices = [WholeChoice(index) for index in range(len(self.jobs))]

        async def collect(delta: Delta) -> None:
            choices[delta.index].add(delta)

        await self._run(collect)
        fragments = self.reply.whole(choice.take() for choice in choices)
        await send_json(send, fragments, self.shared.whole_answers)

    async def _stream(self, events: EventStream) -> None:
        try:
            await self._run(lambda delta: events.send(self.reply.chunk(delta)))
        except StepringError as error:
            if not events.has_begun:
                raise
            await events.end(error)
            return
        if self.streams_usage:
            await events.send(self.reply.usage_chunk())
        await events.end()

    async def _run(self, emit: Emit) -> None:
        # Until every choice has been taken, a wrong prompt must still be able to get a 400.
        all_started = asyncio.Event()
        one_in_line = asyncio.Lock()  # other requests start between this one's choices
        async with self.shared.until_given_up(), first_error(), asyncio.TaskGroup() as group:
            for index in range(len(self.jobs)):
                group.create_task(self._run_choice(index, emit, one_in_line, all_started))

    async def _run_choice(
        self, index: int, emit: Emit, one_in_line: asyncio.Lock, all_started: asyncio.Event
    ) -> None:
        job, shared = self.jobs[index], self.shared
        async with one_in_line:
            await shared.starts.turn()
        if index == len(self.jobs) - 1:
            # If this choice is refused, the others are cancelled before they have woken.
            asyncio.get_running_loop().call_soon(all_started.set)
        decoder = self.codec.streaming_decoder(job.prompt if self.reply.continues_prompt else ())
        choice = Choice(index, decoder, self.stops)
        async with aclosing(shared.router.generate(job)) as outputs:
            async for output in outputs:
                if not all_started.is_set():
                    await all_started.wait()
                is_plain = len(self.jobs) == 1 and not output.logprobs
                await (shared.plain_tokens if is_plain else shared.other_tokens).turn()
                await emit(delta := choice.take(output))
                if delta.finish_reason:
                    return
