"""From SIGKILL to the next token on SmolLM2: stepring mends itself, and vLLM is started again."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from stepring import AsyncClient, Sampling, Scheduler
from tests.checkpoints import smollm2
from tests.daemon import START_TIMEOUT, free_address, run_daemon, wait_for

KILLS = 5
PROMPT = list(range(1000, 1128))


def figures() -> Iterator[Figure]:
    """Both compute a prompt of 128 tokens again, in float32."""
    folder = smollm2()
    with run_daemon(folder, device="cpu") as daemon:
        ours = [asyncio.run(_kill_a_worker(daemon)) for _ in range(rounds(KILLS))]
    yield amount("SIGKILL until the next token", ours, "s", at_most=2)
    # The first start fills vLLM's caches, as an earlier start would have.
    _, *restarts = (_start_vllm(VLLM_PYTHON, folder) for _ in range(1 + rounds(2)))
    yield ratio("restarting vLLM / that", ("vLLM", restarts), ("stepring", ours), "s", at_least=20)


async def _kill_a_worker(daemon: Any) -> float:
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


def _start_vllm(python: Path, folder: Path) -> float:
    """Leaves out the time that it would take anyone to notice the death."""
    address = free_address()
    host, _, port = address.partition(":")
    flags = ["--host", host, "--port", port, "--dtype", "float32", "--enforce-eager"]
    body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        f"http://{address}/v1/completions", body, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"vllm serve failed under {python}; its error is above")
        time.sleep(0.05)
        with contextlib.suppress(OSError), direct.open(request, timeout=START_TIMEOUT):
            return True
        return False

    started = time.perf_counter()
    server = subprocess.Popen(
        [python, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags],
        env=os.environ | VLLM_ENVIRONMENT | {"VLLM_CPU_KVCACHE_SPACE": "1"},
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        wait_for(answers, START_TIMEOUT)
        seconds = time.perf_counter() - started
        server.terminate()
        server.wait(60)
        return seconds
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(60)
