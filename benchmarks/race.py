"""Engines that stay loaded take turns on the same prompts and cores. Prefill counts in the time."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable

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


def race(engines: dict[str, Engine], rounds: int) -> dict[str, float]:
    """The median tokens/s of each engine at each batch size, as `ENGINE_batch_N`."""
    choose, names = random.Random(0), list(engines)
    rates: dict[str, list[float]] = {}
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
                    rates.setdefault(f"{name}_batch_{batch}", []).append(tokens / seconds)
    return {name: statistics.median(values) for name, values in rates.items()}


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
