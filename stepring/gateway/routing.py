"""Chooses where each request runs, and moves it when that place goes down."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import grpc

from stepring import Handover, Output, StepringError
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
# A cached prefix outweighs one more running request for every this many tokens that it has.
TOKENS_PER_REQUEST = 256
# The request itself may be what takes them down.
MAX_MOVES = 3
WAIT_SECONDS = 30.0

log = logging.getLogger("stepring")


@dataclass(frozen=True)
class ModelCard:
    """A name that requests may ask for: a model's, or that of an adapter for the model `base`."""

    name: str
    base: str
    max_model_len: int
    room: int  # the longest sequence that also fits in its KV cache
    weights: str  # equal where a request would go on with the same tokens
    boot_id: int  # of the daemon that said so


@dataclass(frozen=True)
class Job:
    model: ModelCard
    prompt: list[int]
    sampling: pb.Sampling
    ignore_eos: bool = False
    generated: tuple[int, ...] = ()  # before it was moved

    @property
    def lora(self) -> str | None:
        return None if self.model.name == self.model.base else self.model.name


class Upstream(Protocol):
    """Somewhere that jobs run: a daemon, or a Ray deployment. UNAVAILABLE means "try another"."""

    @property
    def is_up(self) -> bool: ...

    @property
    def cards(self) -> Mapping[str, ModelCard]:
        """As they were when it was last up."""

    async def refresh(self) -> None:
        """Brings `is_up` and `cards` up to date. It never raises."""

    async def tokenizer(self) -> pb.Tokenizer: ...

    def cached_tokens(self, job: Job) -> int: ...

    def prefill(self, job: Job) -> AbstractAsyncContextManager[Handover | None]:
        """Holds the prompt's KV until the context is left."""

    def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]: ...


class Router:
    """A job waits up to `wait` seconds for one of the `targets`, and never for the `prefills`."""

    def __init__(
        self,
        targets: Sequence[Upstream],
        prefills: Sequence[Upstream] = (),
        wait: float = WAIT_SECONDS,
    ) -> None:
        self.prefill_fallbacks = 0  # prompts that no prefill upstream computed
        self._targets = targets
        self._prefills = prefills
        self._wait = wait
        self._load = Counter[Upstream]()
        self._without_prefill: set[str] = set()

    @property
    def is_up(self) -> bool:
        return any(target.is_up for target in self._targets)

    @property
    def has_prefills(self) -> bool:
        return bool(self._prefills)

    @property
    def cards(self) -> dict[str, ModelCard]:
        cards = [card for each in self._targets for card in each.cards.values()]
        return {card.name: card for card in sorted(cards, key=lambda card: card.max_model_len)}

    async def refresh(self) -> None:
        """Asks only those that are up, if any is, so that a silent one holds no one up."""
        up = [target for target in self._targets if target.is_up]
        await asyncio.gather(*(target.refresh() for target in up or self._targets))

    async def find(self, name: str) -> ModelCard:
        deadline = time.monotonic() + self._wait
        while name not in self.cards:
            await self.refresh()
            if self.is_up or time.monotonic() > deadline:
                break
            await asyncio.sleep(RETRY_SECONDS)
        if card := self.cards.get(name):
            return card
        if not self.is_up:
            raise StepringError(Code.UNAVAILABLE, "no instance is up")
        message = f"there is no model {name[:200]!r}; there are: {', '.join(self.cards)}"
        raise StepringError(Code.NOT_FOUND, message, "model")

    async def wait_for_target(self, name: str) -> Upstream:
        deadline = time.monotonic() + self._wait
        while not (able := _serving(self._targets, name)):
            if name not in self.cards:
                await self.find(name)
            elif time.monotonic() > deadline:
                message = f"no instance of {name} has been up for {self._wait:g} s"
                raise StepringError(Code.UNAVAILABLE, message)
            await asyncio.sleep(RETRY_SECONDS)
        return able[0]

    async def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the job."""
        generated, weights = list(job.generated), None
        for moves_left in reversed(range(MAX_MOVES + 1)):
            await self.wait_for_target(job.model.name)
            rest = replace(job, generated=tuple(generated))
            try:
                async with aclosing(self._run(rest, weights)) as outputs:
                    async for card, output in outputs:
                        generated += output.token_ids
                        weights = card.weights
                        yield output
                        if output.finish_reason:
                            return
            except StepringError as error:
                if error.code != Code.UNAVAILABLE or not moves_left:
                    raise

    async def _run(
        self, job: Job, weights: str | None
    ) -> AsyncGenerator[tuple[ModelCard, Output], None]:
        """Each output comes with the card of the target that made it."""
        async with AsyncExitStack() as hold:
            handover, fell_back = None, False
            if self._prefills and not job.generated:
                if source := await self._choose_prefill(job):
                    with self._counted(source):
                        handover = await hold.enter_async_context(source.prefill(job))
                fell_back = not handover or bool(handover.failure)
            target = self._choose_target(job, weights)
            card = target.cards[job.model.name]
            with self._counted(target):
                async with aclosing(target.generate(job, handover)) as outputs:
                    async for output in outputs:
                        await hold.aclose()  # the KV has been pulled, or given up on
                        if fell_back:  # only now, since a job that is wrong is no fallback
                            self.prefill_fallbacks += 1
                            fell_back = False
                        yield card, output

    def _choose_target(self, job: Job, weights: str | None) -> Upstream:
        name = job.model.name
        if not (able := _serving(self._targets, name)):
            raise StepringError(Code.UNAVAILABLE, f"no instance of {name} is up")
        same = [each for each in able if weights in (None, each.cards[name].weights)]
        if not (target := self._choose(same, job)):
            message = f"{name} now has other weights or another dtype than this request began on"
            raise StepringError(Code.FAILED_PRECONDITION, message)
        return target

    async def _choose_prefill(self, job: Job) -> Upstream | None:
        name = job.model.name
        # An adapter may have been loaded there since they were last asked.
        unaware = (each for each in self._prefills if job.lora and name not in each.cards)
        await asyncio.gather(*(each.refresh() for each in unaware if each.is_up))
        if source := self._choose(self._prefills, job):
            self._without_prefill.discard(name)
        elif name not in self._without_prefill:
            self._without_prefill.add(name)
            log.warning("no prefill instance of %s is up, so decode computes its prompts", name)
        return source

    def _choose(self, upstreams: Sequence[Upstream], job: Job) -> Upstream | None:
        def cost(upstream: Upstream) -> int:
            return self._load[upstream] * TOKENS_PER_REQUEST - upstream.cached_tokens(job)

        name, length = job.model.name, len(job.prompt) + (job.sampling.max_tokens or 1)
        able = _serving(upstreams, name)
        able = [upstream for upstream in able if length <= upstream.cards[name].room] or able
        return min(able, key=cost) if len(able) > 1 else next(iter(able), None)

    @contextmanager
    def _counted(self, upstream: Upstream) -> Iterator[None]:
        self._load[upstream] += 1
        try:
            yield
        finally:
            self._load[upstream] -= 1


def _serving(upstreams: Sequence[Upstream], name: str) -> list[Upstream]:
    return [upstream for upstream in upstreams if upstream.is_up and name in upstream.cards]
