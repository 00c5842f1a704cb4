"""A daemon's scheduler, for one life of that daemon. It runs beside it: in its child, or in Ray."""

import asyncio
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial

import grpc

from stepring import AsyncClient, Handover, Output, Scheduler, StepringError
from stepring.gateway.cards import cards_of
from stepring.gateway.names import ModelCard
from stepring.gateway.routing import Job, other_model
from stepring.scheduler.usage import Usage
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
POLL_SECONDS = 0.5
STATUS_TIMEOUT = 5.0
NOT_YET_ASKED = "not yet asked"


class Instance:
    """It takes jobs while `run` runs. `name` is what the daemon calls the leases' holder."""

    def __init__(self, client: AsyncClient, name: str, prefix_caching: bool = True) -> None:
        self.info = pb.Info()  # it is replaced when it changes
        self.boot_id = 0
        self.cards: dict[str, ModelCard] = {}
        self.is_stopping = False
        self._problem = NOT_YET_ASKED
        self._client = client
        self._scheduler: Scheduler | None = None
        self._has_moved = asyncio.Event()  # the daemon, to another state
        self._make_scheduler = partial(
            Scheduler,
            client,
            name=name,
            prefix_caching=prefix_caching,
            max_requests=sys.maxsize,  # the bound is each gateway's, over all instances
        )

    @property
    def problem(self) -> str:
        """Why it takes no jobs. Empty if it does."""
        if self.is_stopping:
            return "draining"
        has_lease = self._scheduler and self._scheduler.is_up
        return self._problem or ("" if has_lease else "waiting for a lease")

    @property
    def is_up(self) -> bool:
        return not self.problem

    @property
    def is_updating(self) -> bool:
        return bool(self._scheduler and self._scheduler.is_updating)

    async def run(self) -> None:
        """Until the connection to the daemon is lost, since another daemon may come next."""
        async with asyncio.TaskGroup() as group:
            scheduling = group.create_task(self._keep_scheduling())
            try:
                async with aclosing(self._client.events()) as events:
                    async for event in events:
                        self.is_stopping = event.state == pb.STATE_DRAINING
                        self._has_moved.set()
            except StepringError as error:
                self._note(error)
            scheduling.cancel()

    async def refresh(self) -> None:
        if not self._scheduler:
            return
        try:
            status = await self._client.status(STATUS_TIMEOUT)
        except StepringError as error:
            self._note(error)
            return
        if status.HasField("info") and status.info != self.info:
            self.info = status.info
            self.boot_id = next((group.epoch.boot_id for group in status.groups), 0)
            self.cards = cards_of(self.info, self.boot_id)
        serves = any(group.state == pb.STATE_READY for group in status.groups)
        self._problem = "" if serves else pb.State.Name(status.state).removeprefix("STATE_").lower()

    def measure(self, usage: Usage) -> None:
        if self._scheduler:
            self._scheduler.measure(usage)
        else:
            usage.running, usage.kv_usage = 0, 0

    async def tokenizer(self) -> pb.Tokenizer:
        return await self._client.tokenizer()

    def cached_tokens(self, job: Job) -> int:
        if not self._scheduler:
            return 0
        return self._scheduler.cached_tokens(job.prompt, job.lora, job.cache_salt)

    @asynccontextmanager
    async def prefill(self, job: Job, usage: Usage | None = None) -> AsyncIterator[Handover | None]:
        handover = None
        # If the job itself is wrong, the decode side will say so too.
        with suppress(StepringError), self._scheduling() as scheduler:
            handover = await scheduler.prefill(
                job.prompt,
                job.sampling,
                ignore_eos=job.ignore_eos,
                lora=job.lora,
                cache_salt=job.cache_salt,
                images=job.images,
                usage=usage,
            )
        try:
            yield handover
        finally:
            if handover:
                scheduler.release(handover)

    async def generate(
        self, job: Job, handover: Handover | None, usage: Usage | None = None
    ) -> AsyncGenerator[Output, None]:
        with self._scheduling() as scheduler:
            if not job.model.is_among(self.cards):
                raise other_model(job)
            outputs = scheduler.generate(
                job.prompt,
                job.sampling,
                ignore_eos=job.ignore_eos,
                lora=job.lora,
                handover=handover,
                images=job.images,
                generated=job.generated,
                cache_salt=job.cache_salt,
                weights_fingerprint=job.weights,
                usage=usage,
            )
            async with aclosing(outputs):
                first = await anext(outputs)
                # The scheduler has just asked for the adapter, so it knows better than the cards.
                if job.lora and not job.model.is_among(cards_of(scheduler.info, self.boot_id)):
                    await self.refresh()
                    raise other_model(job)
                yield first
                async for output in outputs:
                    yield output

    async def _keep_scheduling(self) -> None:
        """A scheduler outlasts faults, but it may not get the leases, and it can fail for good."""
        while True:
            try:
                async with self._make_scheduler() as self._scheduler:
                    while not self._scheduler.has_failed:
                        await self.refresh()
                        await self._pause()
            except StepringError as error:
                self._note(error)
            finally:
                self._scheduler = None
            await self._pause()

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._has_moved.wait()
        self._has_moved.clear()

    @contextmanager
    def _scheduling(self) -> Iterator[Scheduler]:
        if not self._scheduler:
            raise StepringError(Code.UNAVAILABLE, f"the daemon is down: {self.problem}")
        try:
            yield self._scheduler
        except StepringError as error:
            if error.code == Code.RESOURCE_EXHAUSTED:  # it will never fit, so no one should retry
                if error.field.startswith("sampling."):
                    raise StepringError(Code.INVALID_ARGUMENT, str(error), error.field) from None
                raise StepringError(Code.OUT_OF_RANGE, str(error), "max_tokens") from None
            raise

    def _note(self, error: StepringError) -> None:
        self._problem = str(error).removeprefix(f"{self._client.address}: ")
