"""Runs a planner on a step stream, and gives each caller its tokens as they come."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Self

import grpc

from stepring.async_client import AsyncClient, AsyncStepStream
from stepring.errors import StepringError
from stepring.ledger import STEP_TIMEOUT
from stepring.scheduler.planner import Counters, Planner
from stepring.scheduler.request import Output
from stepring.v1 import executor_pb2 as pb

RECOVERY_TIMEOUT = 60.0


class Scheduler:
    """Holds a daemon's lease inside `async with`, and batches all `generate` calls together.

    `depth` steps are kept in flight, each computing up to `max_step_tokens` (by default the
    daemon's limit). While no prompt is waiting, a step decodes `iterations` tokens. More than
    `max_requests` at once are refused, and a step unanswered for `step_timeout` fails them all.
    """

    info: pb.Info

    def __init__(
        self,
        client: AsyncClient,
        *,
        name: str = "stepring.Scheduler",
        depth: int = 2,
        max_step_tokens: int | None = None,
        iterations: int = 1,
        prefix_caching: bool = True,
        max_requests: int = 4096,
        step_timeout: float = STEP_TIMEOUT,
    ) -> None:
        if min(depth, iterations, max_step_tokens or 1, max_requests) < 1:
            raise ValueError("depth, max_step_tokens, iterations and max_requests start at 1")
        self._client = client
        self._name = name
        self._depth = depth
        self._max_requests = max_requests
        self._step_timeout = step_timeout
        self._make_planner = partial(
            Planner,
            max_step_tokens=max_step_tokens,
            iterations=iterations,
            prefix_caching=prefix_caching,
        )
        self._has_news = asyncio.Event()
        self._refusal: StepringError | None = _unavailable("enter the scheduler with `async with`")
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self.info = await self._client.info()
        self._planner = self._make_planner(self.info)
        self._depth = min(self._depth, self.info.limits.max_steps_in_flight)
        stream = await self._resources.enter_async_context(self._client.open(self._name))
        self._refusal, self._closing = None, False
        self._driver = asyncio.create_task(self._drive(stream))
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._resources:
            self._stop(_unavailable("the scheduler was closed"))
            self._closing = True
            self._has_news.set()
            # Ending the stream cleanly frees the lease before this returns, but a long step that
            # nobody wants any more is not worth waiting for.
            await asyncio.wait([self._driver], timeout=1)
            self._driver.cancel()
            await asyncio.wait([self._driver])

    @property
    def counters(self) -> Counters:
        return self._planner.counters

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
    ) -> AsyncGenerator[Output, None]:
        """Yields the output as it comes. Closing the generator aborts the request."""
        if self._refusal:
            raise StepringError(self._refusal.code, str(self._refusal))
        if len(self._planner) >= self._max_requests:
            message = f"{self._max_requests} requests are running or waiting, which is the limit"
            raise StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        options = pb.Sampling(stop_token_ids=() if ignore_eos else self.info.model.eos_token_ids)
        options.MergeFrom(sampling or pb.Sampling())

        # No more can come than the model's limit, so a slow reader holds up no one else.
        outputs: asyncio.Queue[Output | StepringError] = asyncio.Queue(
            self.info.model.max_model_len
        )
        request_id = self._planner.add(prompt, options, outputs.put_nowait)
        self._has_news.set()
        try:
            while isinstance(output := await outputs.get(), Output):
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            self._planner.abort(request_id)
            self._has_news.set()

    async def _drive(self, stream: AsyncStepStream) -> None:
        try:
            while not self._closing:
                self._has_news.clear()
                await self._fill_pipeline(stream)
                if stream.in_flight:
                    await self._take_response(stream)
                else:
                    await self._has_news.wait()
            await self._discard_responses(stream)
        except StepringError as error:
            self._stop(error)
        except Exception as error:
            self._stop(StepringError(grpc.StatusCode.INTERNAL, f"the scheduler failed: {error!r}"))
            raise

    async def _fill_pipeline(self, stream: AsyncStepStream) -> None:
        while self._planner.steps_in_flight < self._depth and (messages := self._planner.plan()):
            for message in messages:
                await stream.send(message, self._step_timeout)

    async def _take_response(self, stream: AsyncStepStream) -> None:
        response = await stream.receive(self._step_timeout)
        if self._closing:
            return
        if response.state == pb.STATE_DRAINING:
            self._refusal = _unavailable("the daemon is draining, and takes no new requests")
        if response.HasField("result"):
            self._planner.apply(response.result)
        elif response.HasField("error"):
            error = StepringError.from_proto(response.error)
            if response.state not in (pb.STATE_READY, pb.STATE_RECOVERING):
                raise error
            self._planner.lose_kv(error)
            await self._discard_responses(stream)
            await self._client.wait_healthy(RECOVERY_TIMEOUT)

    async def _discard_responses(self, stream: AsyncStepStream) -> None:
        while stream.in_flight:
            await stream.receive(self._step_timeout)

    def _stop(self, error: StepringError) -> None:
        self._refusal = error
        self._planner.fail_all(error)


def _unavailable(message: str) -> StepringError:
    return StepringError(grpc.StatusCode.UNAVAILABLE, message)
