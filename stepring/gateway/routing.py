"""Chooses where each request runs, and moves it when that place goes down."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import grpc

from stepring import Handover, Output, StepringError
from stepring.gateway.names import ModelCard, Names
from stepring.gateway.releases import Fingerprints, later_options
from stepring.identity.parts import GENERATION, TOKENIZER, Parts, differences
from stepring.scheduler.usage import Usage
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
# A cached prefix outweighs one more running request for every this many tokens that it has.
TOKENS_PER_REQUEST = 256
# With no new token between them. The request itself may be what takes its daemons down.
MAX_MOVES = 3
WAIT_SECONDS = 30.0
# On top of that, for a job whose daemon was the only one, and is out of reach.
RESTART_SECONDS = 30.0
# The field of an UNAVAILABLE from a daemon that was told to stop, for which no job is to blame.
DRAINED = "drained"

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
    request_id: str = ""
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
    def address(self) -> str: ...

    @property
    def is_up(self) -> bool: ...

    @property
    def is_expected(self) -> bool:
        """It is down, but answers, as while it starts or recovers."""

    @property
    def is_streaming(self) -> bool:
        """Its outputs are coming in, and the answer to a `refresh` would wait behind them."""

    @property
    def other_jobs(self) -> int:
        """Those that other gateways have there."""

    @property
    def usage(self) -> Usage | None:
        """By this gateway, if it is known."""

    @property
    def is_updating(self) -> bool:
        """A new job would wait there for new weights."""

    @property
    def cards(self) -> Mapping[str, ModelCard]:
        """As they were when it was last up."""

    async def refresh(self) -> None:
        """Brings `is_up` and `cards` up to date. It never raises."""

    async def tokenizer(self) -> pb.Tokenizer: ...

    async def cached_tokens(self, job: Job) -> int:
        """It never raises, and is 0 if there is no quick answer."""

    def prefill(self, job: Job) -> AbstractAsyncContextManager[Handover | None]:
        """Holds the prompt's KV until the context is left."""

    def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[Output, None]: ...


class UpstreamUsage(NamedTuple):
    address: str
    role: Literal["target", "prefill"]
    is_up: bool
    model: str  # empty until it has been up
    usage: Usage | None


class Router:
    """A job waits up to `wait` seconds for one of the `targets`, and never for the `prefills`.

    Either may give other upstreams each time that it is iterated.
    """

    def __init__(
        self,
        targets: Iterable[Upstream],
        prefills: Iterable[Upstream] = (),
        wait: float = WAIT_SECONDS,
    ) -> None:
        self.prefill_fallbacks = 0  # prompts that no prefill upstream computed
        self._targets = targets
        self._prefills = prefills
        self._wait = wait
        self._load = Counter[Upstream]()
        self._names = Names()
        self._fingerprints = Fingerprints()
        self._without_prefill: set[str] = set()

    @property
    def is_up(self) -> bool:
        cards = self.cards.values()
        return any(self._serving(self._targets, card) for card in cards)

    @property
    def has_prefills(self) -> bool:
        return bool(self._prefills)

    @property
    def cards(self) -> dict[str, ModelCard]:
        cards = self._names.settle([card for each in self._targets for card in each.cards.values()])
        return {card.name: card for card in sorted(cards, key=lambda card: card.max_model_len)}

    def usages(self) -> list[UpstreamUsage]:
        def of(upstream: Upstream, role: Literal["target", "prefill"]) -> UpstreamUsage:
            model = next((card.base for card in upstream.cards.values()), "")
            return UpstreamUsage(upstream.address, role, upstream.is_up, model, upstream.usage)

        targets = [of(each, "target") for each in self._targets]
        return targets + [of(each, "prefill") for each in self._prefills]

    async def refresh(self) -> None:
        """Asks only those that are up, if any is, so that a silent one holds no one up."""
        up = [target for target in self._targets if target.is_up]
        await asyncio.gather(*(target.refresh() for target in up or self._targets))

    async def is_healthy(self) -> bool:
        if not any(target.is_up and target.is_streaming for target in self._targets):
            await self.refresh()
        return self.is_up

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

    async def wait_for_target(self, name: str, job: Job | None = None) -> Upstream:
        """One that could run the job, and of the latest release, whose tokenizer says the most."""
        deadline = time.monotonic() + self._wait
        while not (card := self.cards.get(name)) or not (
            able := self._serving(self._targets, card, job)
        ):
            if not card:
                await self.find(name)
            elif job and (error := self._too_new(job)):
                raise error
            elif time.monotonic() > deadline:
                message = f"no instance of {name} has been up for {self._wait:g} s"
                raise StepringError(Code.UNAVAILABLE, message + self._names.rivalry(name))
            await asyncio.sleep(RETRY_SECONDS)
        return min(able, key=lambda each: each.cards[name].is_of_first_release)

    async def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Closing the generator aborts the job."""
        generated, weights, moves = list(job.generated), job.weights, 0
        while True:
            await self.wait_for_target(job.model.name, job)
            job = self._with_current_card(replace(job, generated=tuple(generated), weights=weights))
            try:
                async with aclosing(self._run(job)) as outputs:
                    async for output in outputs:
                        generated += output.token_ids
                        if output.weights_fingerprint != weights:
                            weights = self._fingerprints.surer(weights, output.weights_fingerprint)
                        yield output
                        if output.finish_reason:
                            return
            except StepringError as error:
                moves = 0 if len(generated) > len(job.generated) else moves
                moves += error.field != DRAINED
                if error.code != Code.UNAVAILABLE or moves > MAX_MOVES:
                    raise
            await self._outwait_a_restart(replace(job, weights=weights))

    async def _outwait_a_restart(self, job: Job) -> None:
        """A job that has lost its daemon waits for longer than a new one, as in a `Scheduler`.

        It also waits if those that are up would only refuse it, as for their new weights.
        """
        name, heard_at = job.model.name, time.monotonic()
        while card := self.cards.get(name):
            having = self._suited([each for each in self._targets if name in each.cards], job)
            if self._serving(having, card, job):
                return
            has_others = len(having) > 1 or self._names.rivalry(name)
            if any(each.is_expected for each in having):
                heard_at = time.monotonic()
            elif has_others or time.monotonic() > heard_at + RESTART_SECONDS:
                return
            await asyncio.sleep(RETRY_SECONDS)

    def _too_new(self, job: Job) -> StepringError | None:
        name, options = job.model.name, later_options(job.sampling, bool(job.images))
        cards = [each.cards[name] for each in self._targets if name in each.cards]
        if options and not job.generated and all(card.is_of_first_release for card in cards):
            message = f"the daemons of {name} are of 0.1.0, which has no {options[0]}; upgrade them"
            return StepringError(Code.INVALID_ARGUMENT, message, options[0])
        return None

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
            handover, fell_back, has_begun = None, False, False
            if self._prefills and not job.generated:
                if source := await self._choose_prefill(job):
                    with self._counted(source):
                        handover = await hold.enter_async_context(
                            source.prefill(self._for(source, job))
                        )
                fell_back = not handover or bool(handover.failure)
            if not (target := await self._choose(self._targets, job)):
                raise StepringError(Code.UNAVAILABLE, f"no instance of {job.model.name} is up")
            with self._counted(target):
                async with aclosing(target.generate(self._for(target, job), handover)) as outputs:
                    async for output in outputs:
                        if not has_begun:
                            has_begun = True
                            await hold.aclose()  # the KV has been pulled, or given up on
                            self.prefill_fallbacks += fell_back  # a job that is wrong is none
                        yield output

    async def _choose_prefill(self, job: Job) -> Upstream | None:
        name = job.model.name
        # The model or the adapter may have been loaded there since they were last asked.
        unaware = (each for each in self._prefills if not self._serving([each], job.model))
        await asyncio.gather(*(each.refresh() for each in unaware if each.is_up))
        if source := await self._choose(self._prefills, job):
            self._without_prefill.discard(name)
        elif name not in self._without_prefill:
            self._without_prefill.add(name)
            log.warning("no prefill instance of %s is up, so decode computes its prompts", name)
        return source

    async def _choose(self, upstreams: Iterable[Upstream], job: Job) -> Upstream | None:
        """Only those are asked for their cache that it could make the cheapest."""
        cached: dict[Upstream, int] = {}
        if fit := self._fittest(upstreams, job):
            within = min(map(self._cost, fit)) + len(job.prompt)
            if len(asked := [each for each in fit if self._cost(each) < within]) > 1:
                counts = await asyncio.gather(*(each.cached_tokens(job) for each in asked))
                cached, fit = dict(zip(asked, counts, strict=True)), self._fittest(upstreams, job)
        return min(fit, key=lambda each: self._cost(each) - cached.get(each, 0), default=None)

    def _fittest(self, upstreams: Iterable[Upstream], job: Job) -> list[Upstream]:
        able = self._suited(self._serving(upstreams, job.model, job), job)
        return [each for each in able if not each.is_updating] or able

    def _suited(self, able: list[Upstream], job: Job) -> list[Upstream]:
        """Where none is, the one that gets the job says why."""

        def has_the_weights(card: ModelCard) -> bool:
            return self._fingerprints.as_known_to(card, job.weights) == card.weights

        name, length = job.model.name, len(job.prompt) + (job.sampling.max_tokens or 1)
        able = [each for each in able if has_the_weights(each.cards[name])] or able
        able = [each for each in able if length <= each.cards[name].room] or able
        return [each for each in able if len(job.images) <= each.cards[name].max_images] or able

    def _cost(self, upstream: Upstream) -> int:
        return (self._load[upstream] + upstream.other_jobs) * TOKENS_PER_REQUEST

    def _serving(
        self, upstreams: Iterable[Upstream], card: ModelCard, job: Job | None = None
    ) -> list[Upstream]:
        def will_do(theirs: ModelCard) -> bool:
            is_too_old = (
                theirs.is_of_first_release and job and later_options(job.sampling, bool(job.images))
            )
            return self._names.allows(theirs) and not is_too_old

        up = (each for each in upstreams if each.is_up and card.is_among(each.cards))
        return [each for each in up if will_do(each.cards[card.name])]

    def _for(self, upstream: Upstream, job: Job) -> Job:
        """With its model and its weights as that one names them."""
        self._fingerprints.note(card := upstream.cards[job.model.name])
        return replace(job, model=card, weights=self._fingerprints.as_known_to(card, job.weights))

    @contextmanager
    def _counted(self, upstream: Upstream) -> Iterator[None]:
        self._load[upstream] += 1
        try:
            yield
        finally:
            self._load[upstream] -= 1
            if not self._load[upstream]:  # it may have left
                del self._load[upstream]


def _for_prompts(parts: Parts) -> Parts:
    """Those that went into a job's prompt and its sampling options."""
    return {key: value for key, value in parts.items() if key.startswith((TOKENIZER, GENERATION))}
