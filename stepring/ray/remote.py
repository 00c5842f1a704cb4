"""A deployment as one of the gateway's upstreams. Ray picks the replica for each call.

A deployment that is called this way has `describe`, `tokenizer`, `generate` and perhaps `prefill`.
The last two are generators, whose first item only says that a replica has the call.

Replicas can have different models, say after the files were replaced. Each refuses the jobs for
another, and gives Ray its identity as a multiplexed model id. Once they are seen to differ, calls
ask for the first model by that id, for as long as a replica has it.

A weights update changes no replica's model id. Each also gives Ray its present weights as one, for
the jobs that have begun on those.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import grpc
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from stepring import Handover, Output, StepringError
from stepring.gateway.names import ModelCard
from stepring.gateway.routing import Job, needs_other_weights
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
Description = tuple[bool, dict[str, ModelCard]]  # whether it is up, and what it serves
# Seconds for a replica to take a call. Ray may first have to start one.
TARGET_TIMEOUT = 600.0
PREFILL_TIMEOUT = 5.0
DESCRIBE_TIMEOUT = 10.0
RETRY_SECONDS = 0.5
# Ray turns to another replica when those with the weights are busy, and when there is none.
TRIES_FOR_WEIGHTS = 3


async def answering(items: AsyncGenerator[object, None]) -> AsyncGenerator[object, None]:
    """An error goes as a value, or Ray would log a client's mistake with a traceback."""
    async with aclosing(items):
        yield None
        try:
            async for item in items:
                yield item
        except StepringError as error:
            yield error


def model_id(cards: dict[str, ModelCard]) -> str:
    """Of the base model, if there is one yet."""
    return next((card.origin for card in cards.values() if card.name == card.base), "")


class Remote:
    # These are each replica's own, and Ray chooses among the replicas.
    is_updating = is_expected = is_streaming = False
    other_jobs = 0
    usage = None

    def __init__(self, handle: DeploymentHandle) -> None:
        self.address: str = handle.deployment_name
        self.is_up = False
        self.cards: dict[str, ModelCard] = {}
        self._handle = self._any_replica = handle
        self._streams = handle.options(stream=True)
        self._running = 0  # calls that replicas are answering
        self._watcher: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        await self._describe()
        self.watch_until_up()

    def watch_until_up(self) -> None:
        """Only then, since a call is a request, and would keep Ray from scaling to zero."""

        async def watch() -> None:
            while not await self._describe():  # noqa: ASYNC110
                await asyncio.sleep(RETRY_SECONDS)

        if not self.is_up and (not self._watcher or self._watcher.done()):
            self._watcher = asyncio.create_task(watch())

    async def tokenizer(self) -> pb.Tokenizer:
        with self._calling(TARGET_TIMEOUT):
            async with asyncio.timeout(TARGET_TIMEOUT):
                tokenizer: pb.Tokenizer = await self._handle.tokenizer.remote()
        return tokenizer

    async def cached_tokens(self, job: Job) -> int:
        return 0

    @asynccontextmanager
    async def prefill(self, job: Job) -> AsyncIterator[Handover | None]:
        """The replica holds the KV for as long as the call lasts."""
        async with aclosing(self._call("prefill", PREFILL_TIMEOUT, job)) as items:
            try:
                handover = await anext(items)
            except StepringError as error:
                handover, self.is_up = Handover(failure=f"prefill failed: {error}"), False
                self.watch_until_up()
            yield handover

    async def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]:
        job, deadline = replace(job, is_pinned=True), time.monotonic() + TARGET_TIMEOUT
        streams, tries_for_weights = None, TRIES_FOR_WEIGHTS
        while True:
            has_begun = False
            call = self._call("generate", TARGET_TIMEOUT, job, handover, streams=streams)
            try:
                async with aclosing(call) as items:
                    async for item in items:
                        has_begun = True
                        yield item
                return
            except StepringError as error:
                if needs_other_weights(error) and tries_for_weights and not has_begun:
                    streams = self._streams.options(multiplexed_model_id=job.weights)
                    tries_for_weights -= 1
                    continue
                if (error.code, error.field) != (Code.UNAVAILABLE, "model"):
                    raise
                self._prefer(model_id(self.cards))
                await self.refresh()
                if not job.model.is_among(self.cards) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def _prefer(self, model: str) -> None:
        self._handle = self._any_replica.options(multiplexed_model_id=model)
        self._streams = self._handle.options(stream=True)

    async def _describe(self) -> bool:
        is_up, cards = await self._ask()
        if (first := model_id(self.cards)) and model_id(cards) not in ("", first):
            self._prefer(first)
            is_up, cards = await self._ask()
            # Ray also turns to another replica when those with the model are busy.
            if self._running and model_id(cards) != first:
                cards = {}
            elif model_id(cards) not in ("", first):
                self._prefer("")
        self.is_up, self.cards = is_up, cards or self.cards
        return is_up

    async def _ask(self) -> Description:
        response = self._handle.describe.remote()
        try:
            with suppress(TimeoutError, RayError, RayServeException):
                async with asyncio.timeout(DESCRIBE_TIMEOUT):
                    description: Description = await response
                    return description
        finally:
            response.cancel()
        return False, {}

    async def _call(
        self,
        method: str,
        timeout: float,
        *arguments: object,
        streams: "DeploymentHandle | None" = None,
    ) -> AsyncGenerator[Any, None]:
        items = getattr(streams or self._streams, method).remote(*arguments)
        is_running = False
        try:
            with self._calling(timeout):
                async with asyncio.timeout(timeout):
                    await anext(items)
                # From here on, the scheduler's deadlines and Ray's health checks bound the wait.
                async for item in items:
                    if isinstance(item, StepringError):
                        raise item
                    if not is_running:
                        is_running, self._running = True, self._running + 1
                    if isinstance(item, Output) and item.finish_reason:
                        await anext(items, None)  # or Ray would count the call as cancelled
                    yield item
        finally:
            self._running -= is_running
            items.cancel()

    @contextmanager
    def _calling(self, timeout: float) -> Iterator[None]:
        name = self._handle.deployment_name
        try:
            yield
        except TimeoutError:
            message = f"no replica of {name} took the request in {timeout:g} s"
            raise StepringError(Code.DEADLINE_EXCEEDED, message) from None
        except BackPressureError:
            raise StepringError(Code.RESOURCE_EXHAUSTED, f"the queue of {name} is full") from None
        except RayTaskError as error:
            if isinstance(error.cause, StepringError):
                raise error.cause from None
            raise  # a bug, which another replica would have too
        except (RayError, RayServeException) as error:
            message = f"a replica of {name} was lost ({type(error).__name__})"
            raise StepringError(Code.UNAVAILABLE, message) from None
