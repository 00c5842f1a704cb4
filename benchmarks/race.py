"""Engines that stay loaded take turns on the same prompts and cores. Prefill counts in the time."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator

from benchmarks.figures import Figure, ratio
from stepring import AsyncClient, Scheduler
from tests.daemon import complete

BATCHES = (1, 16)
TOKENS_IN, TOKENS_OUT, WARM_UP_TOKENS = 128, 64, 4
VOCAB_SIZE = 49152
# vLLM's queues and OpenMP's threads spin after their last work, which would slow the next engine.
PAUSE = 1.5

Prompts = list[list[int]]
# Runs prompts together for so many tokens each. Gives the seconds taken and the tokens made.
Engine = Callable[[Prompts, int], tuple[float, int]]
# Each round's tokens/s, by engine and batch size.
Rates = dict[tuple[str, int], list[float]]


def race(engines: dict[str, Engine], rounds: int) -> Rates:
    choose, names = random.Random(0), list(engines)
    rates: Rates = {}
    for batch in BATCHES:
        for turn in range(1 + rounds):
            prompts = [choose.choices(range(VOCAB_SIZE), k=TOKENS_IN) for _ in range(batch)]
            count = TOKENS_OUT if turn else WARM_UP_TOKENS
            names.append(names.pop(0))
            for name in names:
                time.sleep(PAUSE)
                seconds, tokens = engines[name](prompts, count)
                if tokens != batch * count:
                    raise RuntimeError(f"{name} made {tokens} tokens, not {batch * count}")
                if turn:
                    rates.setdefault((name, batch), []).append(tokens / seconds)
    return rates


def compare(rates: Rates, ours: str, theirs: str, *targets: float | None) -> Iterator[Figure]:
    """With a target for each batch size."""
    for batch, least in zip(BATCHES, targets, strict=True):
        over, under = ((name, rates[name, batch]) for name in (ours, theirs))
        yield ratio(f"{ours} / {theirs}, batch {batch}", over, under, "tokens/s", at_least=least)


def through_daemon(address: str) -> Engine:
    async def run(prompts: Prompts, count: int) -> tuple[float, int]:
        async with (
            AsyncClient(address) as client,
            Scheduler(client, prefix_caching=False) as scheduler,
        ):
            started = time.perf_counter()
            jobs = (complete(scheduler, prompt, max_tokens=count) for prompt in prompts)
            tokens = sum(map(len, await asyncio.gather(*jobs)))
            return time.perf_counter() - started, tokens

    return lambda prompts, count: asyncio.run(run(prompts, count))
