"""A deployment as one of the gateway's upstreams. Ray picks the replica for each call.

A deployment that is called this way has `describe`, `tokenizer`, `generate` and perhaps `prefill`.
The last two are generators, whose first item only says that a replica has the call.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

import grpc
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from stepring import Handover, Output, StepringError
from stepring.gateway.routing import Job, ModelCard
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
Description = tuple[bool, dict[str, ModelCard]]  # whether it is up, and what it serves
# Seconds for a replica to take a call. Ray may first have to start one.
TARGET_TIMEOUT = 600.0
PREFILL_TIMEOUT = 5.0
DESCRIBE_TIMEOUT = 10.0
RETRY_SECONDS = 0.5


async def answering(items: AsyncGenerator[object, None]) -> AsyncGenerator[object, None]:
    """An error goes as a value, or Ray would log a client's mistake with a traceback."""
    async with aclosing(items):
        yield None
        try:
            async for item in items:
                yield item
        except StepringError as error:
            yield error


class Remote:
    def __init__(self, handle: DeploymentHandle) -> None:
        self.is_up = False
        self.cards: dict[str, ModelCard] = {}
        self._handle = handle
        self._streams = handle.options(stream=True)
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

    def cached_tokens(self, job: Job) -> int:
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

    def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]:
        return self._call("generate", TARGET_TIMEOUT, job, handover)

    async def _describe(self) -> bool:
        response, is_up = self._handle.describe.remote(), False
        try:
            with suppress(TimeoutError, RayError, RayServeException):
                async with asyncio.timeout(DESCRIBE_TIMEOUT):
                    is_up, cards = await response
                self.cards = cards or self.cards
        finally:
            response.cancel()
        self.is_up = is_up
        return is_up

    async def _call(
        self, method: str, timeout: float, *arguments: object
    ) -> AsyncGenerator[Any, None]:
        items = getattr(self._streams, method).remote(*arguments)
        try:
            with self._calling(timeout):
                async with asyncio.timeout(timeout):
                    await anext(items)
                # From here on, the scheduler's deadlines and Ray's health checks bound the wait.
                async for item in items:
                    if isinstance(item, StepringError):
                        raise item
                    if isinstance(item, Output) and item.finish_reason:
                        await anext(items, None)  # or Ray would count the call as cancelled
                    yield item
        finally:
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
