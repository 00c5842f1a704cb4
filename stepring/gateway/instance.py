"""One daemon and its scheduler, kept through the daemon's absences."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial

import grpc

from stepring import AsyncClient, Handover, Output, Scheduler, StepringError
from stepring.gateway.names import ModelCard
from stepring.gateway.routing import Job, other_model
from stepring.identity.parts import in_order
from stepring.scheduler.driver import LONG_OUTAGE
from stepring.scheduler.request import longest_sequence
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
POLL_SECONDS = 0.5
STATUS_TIMEOUT = 5.0

log = logging.getLogger("stepring")


class Instance:
    """An `Upstream` while `run` runs. `name` is what the daemon calls the lease's holder."""

    def __init__(
        self, client: AsyncClient, name: str, has_peers: bool = False, prefix_caching: bool = True
    ) -> None:
        self.cards: dict[str, ModelCard] = {}
        self.problem: str | None = "not yet asked"
        self._client = client
        self._scheduler: Scheduler | None = None
        self._made_for = self._now_serves = pb.Info()
        self._boot_id, self._first_weights = 0, ""
        self._make_scheduler = partial(
            Scheduler,
            client,
            name=name,
            prefix_caching=prefix_caching,
            max_requests=sys.maxsize,  # the bound is the gateway's, over all instances
        )
        if has_peers:  # requests need not sit out an outage here
            self._make_scheduler = partial(
                self._make_scheduler, reconnect_timeout=POLL_SECONDS, recovery_timeout=LONG_OUTAGE
            )

    @property
    def is_up(self) -> bool:
        is_fit = not self.problem and self._made_for == self._now_serves
        return bool(is_fit and self._scheduler and self._scheduler.is_up)

    @property
    def is_updating(self) -> bool:
        return bool(self._scheduler and self._scheduler.is_updating)

    async def run(self) -> None:
        while True:
            try:
                async with self._make_scheduler() as self._scheduler:
                    self._made_for = _essentials(self._scheduler.info)
                    await self.refresh()
                    while not self._needs_another(self._scheduler):
                        await asyncio.sleep(POLL_SECONDS)
                        await self.refresh()
            except StepringError as error:
                self._note(str(error).removeprefix(f"{self._client.address}: "))
            finally:
                self._scheduler = None
            await asyncio.sleep(POLL_SECONDS)

    async def refresh(self) -> None:
        if not self._scheduler:
            return
        try:
            status = await self._client.status(STATUS_TIMEOUT)
        except StepringError as error:
            self._note(str(error).removeprefix(f"{self._client.address}: "))
            return
        if status.HasField("info"):
            self._follow(status.info, next((group.epoch.boot_id for group in status.groups), 0))
        serves = any(group.state == pb.STATE_READY for group in status.groups)
        self._note(None if serves else pb.State.Name(status.state).removeprefix("STATE_").lower())

    async def tokenizer(self) -> pb.Tokenizer:
        return await self._client.tokenizer()

    def cached_tokens(self, job: Job) -> int:
        if not self._scheduler:
            return 0
        return self._scheduler.cached_tokens(job.prompt, job.lora, job.cache_salt)

    @asynccontextmanager
    async def prefill(self, job: Job) -> AsyncIterator[Handover | None]:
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
            )
        try:
            yield handover
        finally:
            if handover:
                scheduler.release(handover)

    async def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]:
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
            )
            async with aclosing(outputs):
                first = await anext(outputs)
                # The scheduler has just asked for the adapter, so it knows better than the cards.
                if job.lora and not job.model.is_among(self._cards_of(scheduler.info)):
                    await self.refresh()
                    raise other_model(job)
                yield first
                async for output in outputs:
                    yield output

    def _follow(self, info: pb.Info, boot_id: int) -> None:
        """Only a weights update changes the model of a running daemon. The scheduler follows it."""
        if boot_id != self._boot_id or not info.model.weights_updates:
            self._boot_id, self._first_weights = boot_id, info.model.weights_fingerprint
        elif self._made_for == self._now_serves:
            self._made_for = _essentials(info)
        self.cards, self._now_serves = self._cards_of(info), _essentials(info)

    def _cards_of(self, info: pb.Info) -> dict[str, ModelCard]:
        return _cards(info, self._boot_id, self._first_weights)

    def _needs_another(self, scheduler: Scheduler) -> bool:
        """A scheduler outlasts restarts, but it can fail for good, and it is made for one model."""
        is_spent = not (scheduler.is_up or scheduler.load)
        return not self.problem and (is_spent or self._made_for != self._now_serves)

    @contextmanager
    def _scheduling(self) -> Iterator[Scheduler]:
        if not self._scheduler:
            raise StepringError(Code.UNAVAILABLE, f"{self._client.address}: {self.problem}")
        try:
            yield self._scheduler
        except StepringError as error:
            if error.code == Code.RESOURCE_EXHAUSTED:  # it will never fit, so no one should retry
                if error.field.startswith("sampling."):
                    raise StepringError(Code.INVALID_ARGUMENT, str(error), error.field) from None
                raise StepringError(Code.OUT_OF_RANGE, str(error), "max_tokens") from None
            raise

    def _note(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("%s is down: %s", self._client.address, problem)
        elif self.problem and not problem:
            log.info("%s is up, with %s", self._client.address, ", ".join(self.cards))
        self.problem = problem


def _cards(info: pb.Info, boot_id: int, first_weights: str) -> dict[str, ModelCard]:
    model, thinking, parts = info.model, info.model.thinking, in_order(info.model.identity_parts)
    card = ModelCard(
        name=model.name,
        base=model.name,
        max_model_len=model.max_model_len,
        room=longest_sequence(info),
        # An older daemon's fingerprint leaves the dtype out.
        identity=f"{model.weights_fingerprint} {model.dtype}",
        origin=f"{first_weights} {model.dtype}",
        boot_id=boot_id,
        parts=parts,
        weights=model.weights_fingerprint,
        vocab_size=model.vocab_size,
        max_images=info.limits.max_images,
        no_images=info.no_images,
        eos_token_ids=tuple(model.eos_token_ids),
        thinking_ids=(thinking.start_token_id, thinking.stop_token_id)
        if model.HasField("thinking")
        else None,
    )
    return {model.name: card} | {
        each.name: replace(
            card,
            name=each.name,
            identity=f"{card.identity} {each.digest}",
            origin=f"{card.origin} {each.digest}",
            parts=parts | {"the adapter's digest": each.digest},
        )
        for each in info.adapters
    }


def _essentials(info: pb.Info) -> pb.Info:
    """What a scheduler takes from its first look at a daemon, and keeps."""
    return pb.Info(model=info.model, dp_groups=info.dp_groups, parallel=info.parallel)
