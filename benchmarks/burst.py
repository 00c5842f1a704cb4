"""A stream's time between tokens while long prompts arrive, on SmolLM2, with the same two cores."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import CORES
from benchmarks.race import VOCAB_SIZE
from stepring import Sampling
from tests.checkpoints import smollm2
from tests.daemon import COMMAND
from tests.executor.transfer.support import complete, run_all, schedulers

ROUNDS = 3
PROMPTS, PROMPT_TOKENS = 6, 1024
SIZES = {"kv_blocks": 1024, "max_model_len": 4096, "max_step_tokens": 512, "device": "cpu"}


def figures() -> Iterator[Figure]:
    """One instance has both cores, and P/D has one for each side."""
    cores = CORES[:2]

    def on(*own: int) -> dict[str, Any]:
        return SIZES | {"command": ["taskset", "-c", ",".join(map(str, own)), *COMMAND]}

    setups = {
        "one instance": [on(*cores)],
        "P/D": [on(cores[0]) | {"role": "decode"}, on(cores[-1]) | {"role": "prefill"}],
    }
    ms = defaultdict(list)
    for name, settings in setups.items():
        with run_all(smollm2(), *settings) as daemons:
            for seed in range(rounds(ROUNDS)):
                gaps = asyncio.run(_gaps_in_a_burst(daemons, seed))
                for rank in 50, 99:
                    ms[name, rank].append(1e3 * np.percentile(gaps, rank))
    for rank in 50, 99:
        over, under = ((name, ms[name, rank]) for name in ("P/D", "one instance"))
        yield ratio(f"time between tokens in a burst, p{rank}, P/D / one", over, under, "ms")


async def _gaps_in_a_burst(daemons: list[Any], seed: int) -> list[float]:
    choose = random.Random(seed)
    prompts = [choose.choices(range(VOCAB_SIZE), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    async with schedulers(*daemons) as (scheduler, *others):
        prefill = next(iter(others), None)
        stream = scheduler.generate(prompts[0][:32], Sampling(), ignore_eos=True, prefill=prefill)
        async with aclosing(stream):
            for _ in range(8):
                await anext(stream)
            burst = asyncio.gather(
                *(complete(scheduler, p, count=2, prefill=prefill) for p in prompts)
            )
            times = [time.perf_counter()]
            while not burst.done():
                await anext(stream)
                times.append(time.perf_counter())
            await burst
        if scheduler.counters.pull_fallbacks:
            raise RuntimeError("a prompt was computed on the decode side")
    return [after - before for before, after in pairwise(times)]
