"""What kept weights and KV save after a SIGKILL, and what they cost before it. In float32.

The small model has SmolLM2's depth and a tenth of its weights. A stream goes on through each kill.
"""

import asyncio
import contextlib
import os
import random
import re
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.race import compare, race, through_daemon
from stepring import AsyncClient, Sampling, Scheduler
from tests.checkpoints import smollm2, tiny_checkpoint
from tests.daemon import run_daemon

KILLS, RACES = 7, 5
SHORT, LONG = 410, 4096
KV_GIB = 0.25  # room for the longest context, and for a race's batch
SMALL = {
    "num_hidden_layers": 30,
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 8192,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
VLLM = {"command": [VLLM_PYTHON, "-P", "-m", "executor"], "env": VLLM_ENVIRONMENT}


def on_torch() -> Iterator[Figure]:
    return _figures(0.15, backend="torch")


def on_vllm() -> Iterator[Figure]:
    return _figures(0.25, backend="vllm", **VLLM)


def _figures(share_of_prefill: float, **settings: Any) -> Iterator[Figure]:
    settings |= {"device": "cpu", "dtype": "float32", "kv_gib": KV_GIB}
    with run_daemon(smollm2(), **settings) as kept:
        with run_daemon(smollm2(), keep_memory=False, **settings) as plain:
            yield from _cost({"kept": kept, "not kept": plain})
        _, short = stalls(kept, SHORT)
        prefill, long = stalls(kept, LONG)
    with tempfile.TemporaryDirectory() as folder, run_daemon(_small(folder), **settings) as daemon:
        _, small = stalls(daemon, SHORT)
    usual, longer = (f"{SHORT} tokens", short), (f"{LONG} tokens", long)
    yield amount(f"SIGKILL until the next token, at {SHORT} tokens", short, "s")
    yield ratio("that at 10x the context", longer, usual, "s", at_most=1.3)
    yield ratio("that at 10x the weights", ("135M", short), ("13M", small), "s", at_most=1.3)
    measure = f"that at {LONG} tokens / their prefill"
    yield ratio(measure, longer, ("prefill", [prefill]), "s", at_most=share_of_prefill)


def stalls(daemon: Any, context: int) -> tuple[float, list[float]]:
    """The seconds until a prompt's first token, and from each kill until the next token."""

    async def run() -> tuple[float, list[float]]:
        prompt = random.Random(context).choices(range(SMALL["vocab_size"]), k=context)
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            outputs = scheduler.generate(prompt, Sampling(max_tokens=1024), ignore_eos=True)
            async with contextlib.aclosing(outputs):
                started = time.perf_counter()
                await anext(outputs)
                prefill, seconds = time.perf_counter() - started, []
                for kill in range(rounds(KILLS)):
                    [worker] = (await client.status()).workers
                    for _ in range(4):
                        await anext(outputs)
                    killed = time.perf_counter()
                    os.kill(worker.pid, signal.SIGKILL)
                    # A token that was already on its way does not count.
                    while scheduler.counters.reclaims + scheduler.counters.recomputes <= kill:
                        await anext(outputs)
                    seconds.append(time.perf_counter() - killed)
                return prefill, seconds

    return asyncio.run(run())


def _cost(daemons: dict[str, Any]) -> Iterator[Figure]:
    engines = {name: through_daemon(daemon.address) for name, daemon in daemons.items()}
    yield from compare(race(engines, rounds(RACES)), "kept", "not kept", 0.98, 0.98)
    over, under = ((name, [_peak_mebibytes(daemon)]) for name, daemon in daemons.items())
    yield ratio("peak memory, kept / not kept", over, under, "MiB", at_most=1.02)


def _peak_mebibytes(daemon: Any) -> float:
    """A first worker has touched every page that is kept, so its own peak counts them."""
    pids = daemon.process.pid, *daemon.worker_pids
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(peak) for text in texts for peak in re.findall(r"VmHWM:\s*(\d+)", text)) / 1024


def _small(folder: str) -> Path:
    """In bfloat16, as SmolLM2 is stored."""
    file = tiny_checkpoint(Path(folder), "llama", **SMALL) / "model.safetensors"
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(file).items()}
    save_file(tensors, file, metadata={"format": "pt"})
    return file.parent
