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
from stepring.gateway.names import ModelCard, Names
from stepring.identity.parts import GENERATION, TOKENIZER, Parts, differences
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
class Job:
    model: ModelCard
    prompt: list[int]
    sampling: pb.Sampling
    ignore_eos: bool = False
    cache_salt: str = ""
    generated: tuple[int, ...] = ()  # before it was moved
    weights: str = ""  # the fingerprint of those that it needs, since its request began on them
    is_pinned: bool = False  # to its card's identity, by a router further up
    images: tuple[bytes, ...] = ()  # files, for which the prompt has placeholders

    @property
    def lora(self) -> str | None:
        return None if self.model.name == self.model.base else self.model.name


def other_model(job: Job) -> StepringError:
    """What an upstream raises, before any output, when the job's card is not its own."""
    return StepringError(Code.UNAVAILABLE, f"{job.model.name} is another model there", "model")


def needs_other_weights(error: StepringError) -> bool:
    return (error.code, error.field) == (Code.FAILED_PRECONDITION, "weights_fingerprint")


class Upstream(Protocol):
    """Somewhere that jobs run: a daemon, or a Ray deployment. UNAVAILABLE means "try another"."""

    @property
    def is_up(self) -> bool: ...

    @property
    def is_updating(self) -> bool:
        """A new job would wait there for new weights."""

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
        self._names = Names()
        self._without_prefill: set[str] = set()

    @property
    def is_up(self) -> bool:
        cards = self.cards.values()
        return any(_serving(self._targets, card) for card in cards)

    @property
    def has_prefills(self) -> bool:
        return bool(self._prefills)

    @property
    def cards(self) -> dict[str, ModelCard]:
        cards = self._names.settle([card for each in self._targets for card in each.cards.values()])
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

    async def only_model(self) -> str:
        """For a request that names none."""
        if not self.cards:
            await self.refresh()
        if not (bases := sorted({card.base for card in self.cards.values()})):
            raise StepringError(Code.UNAVAILABLE, "no instance is up")
        if len(bases) > 1:
            message = f"model: name one of {', '.join(bases)}"
            raise StepringError(Code.INVALID_ARGUMENT, message, "model")
        return bases[0]

    async def wait_for_target(self, name: str) -> Upstream:
        deadline = time.monotonic() + self._wait
        while not (card := self.cards.get(name)) or not (able := _serving(self._targets, card)):
            if not card:
                await self.find(name)
            elif time.monotonic() > deadline:
                message = f"no instance of {name} has been up for {self._wait:g} s"
                raise StepringError(Code.UNAVAILABLE, message + self._names.rivalry(name))
            await asyncio.sleep(RETRY_SECONDS)
        return able[0]

    async def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the job."""
        generated, weights = list(job.generated), job.weights
        for moves_left in reversed(range(MAX_MOVES + 1)):
            await self.wait_for_target(job.model.name)
            job = self._with_current_card(replace(job, generated=tuple(generated), weights=weights))
            try:
                async with aclosing(self._run(job)) as outputs:
                    async for output in outputs:
                        generated += output.token_ids
                        weights = output.weights_fingerprint
                        yield output
                        if output.finish_reason:
                            return
            except StepringError as error:
                if error.code != Code.UNAVAILABLE or not moves_left:
                    raise

    def _with_current_card(self, job: Job) -> Job:
        """The name may have passed to another model, which can take a job that has not begun."""
        old, new = job.model, self.cards[job.model.name]
        if old.is_among({new.name: new}):
            return job
        if job.is_pinned:
            raise other_model(job)
        if job.generated or _for_prompts(old.parts) != _for_prompts(new.parts):
            found = differences(old.parts, "the one before", new.parts, "this one")
            message = f"{new.name} is now another model than this request began on: {found}"
            raise StepringError(Code.FAILED_PRECONDITION, message)
        return replace(job, model=new)

    async def _run(self, job: Job) -> AsyncGenerator[Output, None]:
        async with AsyncExitStack() as hold:
            handover, fell_back = None, False
            if self._prefills and not job.generated:
                if source := await self._choose_prefill(job):
                    with self._counted(source):
                        handover = await hold.enter_async_context(source.prefill(job))
                fell_back = not handover or bool(handover.failure)
            if not (target := self._choose(self._targets, job)):
                raise StepringError(Code.UNAVAILABLE, f"no instance of {job.model.name} is up")
            with self._counted(target):
                async with aclosing(target.generate(job, handover)) as outputs:
                    async for output in outputs:
                        await hold.aclose()  # the KV has been pulled, or given up on
                        if fell_back:  # only now, since a job that is wrong is no fallback
                            self.prefill_fallbacks += 1
                            fell_back = False
                        yield output

    async def _choose_prefill(self, job: Job) -> Upstream | None:
        name = job.model.name
        # The model or the adapter may have been loaded there since they were last asked.
        unaware = (each for each in self._prefills if not _serving([each], job.model))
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
        able = _serving(upstreams, job.model)
        # Where none is fit, the one that gets the job says why.
        able = [each for each in able if each.cards[name].weights == job.weights] or able
        able = [each for each in able if length <= each.cards[name].room] or able
        able = [each for each in able if len(job.images) <= each.cards[name].max_images] or able
        able = [each for each in able if not each.is_updating] or able
        return min(able, key=cost) if len(able) > 1 else next(iter(able), None)

    @contextmanager
    def _counted(self, upstream: Upstream) -> Iterator[None]:
        self._load[upstream] += 1
        try:
            yield
        finally:
            self._load[upstream] -= 1


def _serving(upstreams: Sequence[Upstream], card: ModelCard) -> list[Upstream]:
    return [each for each in upstreams if each.is_up and card.is_among(each.cards)]


def _for_prompts(parts: Parts) -> Parts:
    """Those that went into a job's prompt and its sampling options."""
    return {key: value for key, value in parts.items() if key.startswith((TOKENIZER, GENERATION))}
