"""Engines that stay loaded take turns on the same prompts and cores. Prefill counts in the time."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.figures import Figure, ratio
from benchmarks.held import Engine, Prompts
from stepring import AsyncClient, Scheduler
from tests.daemon import complete

BATCHES = (1, 16)
TOKENS_IN, TOKENS_OUT, WARM_UP_TOKENS = 128, 64, 4
VOCAB_SIZE = 49152
# OpenMP's threads spin after their last work, which would slow the next engine.
PAUSE = 0.3
# More rounds would take minutes and tell nothing, as with bfloat16 on a CPU that emulates it.
FAR_BEHIND, LONG_ROUND_SECONDS = 3, 20

# Each round's tokens/s, by engine and batch size.
Rates = dict[tuple[str, int], list[float]]
# Gives what both engines take as one prompt. It travels as JSON.
MakePrompt = Callable[[random.Random], Any]


def random_prompt(choose: random.Random, vocab_size: int = VOCAB_SIZE) -> list[int]:
    return choose.choices(range(vocab_size), k=TOKENS_IN)


def race(engines: dict[str, Engine], rounds: int, prompt: MakePrompt = random_prompt) -> Rates:
    choose, names = random.Random(0), list(engines)
    rates: Rates = {}
    for batch in BATCHES:
        for turn in range(1 + rounds):
            prompts = [prompt(choose) for _ in range(batch)]
            count = TOKENS_OUT if turn else WARM_UP_TOKENS
            names.append(names.pop(0))
            for name in names:
                if turn > 1 and is_far_behind(rates, name, batch):
                    continue
                time.sleep(PAUSE)
                rate = tokens_per_second(engines[name], prompts, count)
                if turn:
                    rates.setdefault((name, batch), []).append(rate)
    return rates


def is_far_behind(rates: Rates, name: str, batch: int) -> bool:
    """By the first timed round."""
    rate = rates[name, batch][0]
    best = max(runs[0] for (_, size), runs in rates.items() if size == batch)
    return rate * FAR_BEHIND < best and batch * TOKENS_OUT / rate > LONG_ROUND_SECONDS


def tokens_per_second(engine: Engine, prompts: Prompts, count: int) -> float:
    seconds, outputs = engine(prompts, count)
    if (lengths := list(map(len, outputs))) != [count] * len(prompts):
        raise RuntimeError(f"an engine made {lengths} tokens, not {count} for each prompt")
    return count * len(prompts) / seconds


def compare(rates: Rates, ours: str, theirs: str, *targets: float | None) -> Iterator[Figure]:
    """With a target for each batch size."""
    for batch, least in zip(BATCHES, targets, strict=True):
        over, under = ((name, rates[name, batch]) for name in (ours, theirs))
        yield ratio(f"{ours} / {theirs}, batch {batch}", over, under, "tokens/s", at_least=least)


def through_daemon(address: str, stream_interval: float = 0, **sampling: Any) -> Engine:
    async def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        async with (
            AsyncClient(address) as client,
            Scheduler(client, prefix_caching=False, stream_interval=stream_interval) as scheduler,
        ):
            started = time.perf_counter()
            jobs = (complete(scheduler, prompt, max_tokens=count, **sampling) for prompt in prompts)
            tokens = await asyncio.gather(*jobs)
            return time.perf_counter() - started, tokens

    return lambda prompts, count: asyncio.run(run(prompts, count))
