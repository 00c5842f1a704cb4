"""From SIGKILL to the next token on SmolLM2: stepring recovers, and vLLM is started again."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.startup import PROMPT, start_vllm
from stepring import AsyncClient, Sampling, Scheduler
from tests.checkpoints import smollm2
from tests.daemon import run_daemon

KILLS = 5


def figures() -> Iterator[Figure]:
    """Both compute a prompt of 128 tokens again, in float32. Nobody has to notice vLLM's death."""
    folder = smollm2()
    with run_daemon(folder, device="cpu") as daemon:
        ours = [asyncio.run(kill_a_worker(daemon)) for _ in range(rounds(KILLS))]
    yield amount("SIGKILL until the next token", ours, "s", at_most=2)
    # The first start fills vLLM's caches, as an earlier start would have.
    _, *restarts = (start_vllm(folder) for _ in range(1 + rounds(2)))
    yield ratio("restarting vLLM / that", ("vLLM", restarts), ("stepring", ours), "s", at_least=20)


async def kill_a_worker(daemon: Any) -> float:
    [pid] = daemon.worker_pids
    async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
        outputs = scheduler.generate(PROMPT, Sampling(max_tokens=64), ignore_eos=True)
        async with contextlib.aclosing(outputs):
            for _ in range(4):
                await anext(outputs)
            killed = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            # A token that was already on its way does not count.
            while not scheduler.counters.recomputes:
                await anext(outputs)
            return time.perf_counter() - killed
