"""Tokens/s on SmolLM2: through the daemon, the same backend in process, and transformers.

All three stay loaded and take turns on the same prompts and cores. Prefill counts in the time.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from executor.model import read_model
from executor.plan import Plan, make_info, make_spec
from executor.settings import Settings
from executor.topology import make_topology
from stepring import AsyncClient, Output, Scheduler
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import complete, prefill, run_daemon
from workers.backends.base import Placement
from workers.backends.torch import TorchBackend
from workers.runner import Runner
from workers.swap import BlockMover

BATCHES = (1, 16)
TOKENS_IN, TOKENS_OUT, ROUNDS = 128, 64, 5
SETTINGS: dict[str, Any] = {"device": "cpu", "dtype": "float32", "kv_blocks": 256}
# OpenMP's threads spin for a moment after their last work, which would slow the next engine.
PAUSE = 0.5

Prompts = list[list[int]]
# Runs prompts together for so many tokens each. Gives the seconds taken and the tokens made.
Engine = Callable[[Prompts, int], tuple[float, int]]


def measure() -> dict[str, float]:
    """The median tokens/s as `ENGINE_batch_N`, and the seconds that `stepring health` takes."""
    folder, choose = smollm2(), random.Random(0)
    rates: dict[str, list[float]] = {}
    with run_daemon(folder, **SETTINGS) as daemon:
        engines: list[tuple[str, Engine]] = [
            ("grpc", lambda *work: asyncio.run(through_daemon(daemon.address, *work))),
            ("in_process", _in_process(folder)),
            ("transformers", _transformers(folder)),
        ]
        for batch in BATCHES:
            for turn in range(1 + ROUNDS):
                prompts = [choose.choices(range(49152), k=TOKENS_IN) for _ in range(batch)]
                count = TOKENS_OUT if turn else 4
                engines.append(engines.pop(0))
                for name, engine in engines:
                    time.sleep(PAUSE)
                    seconds, tokens = engine(prompts, count)
                    if tokens != batch * count:
                        raise RuntimeError(f"{name} made {tokens} tokens, not {batch * count}")
                    if turn:
                        rates.setdefault(f"{name}_batch_{batch}", []).append(tokens / seconds)
        results = {name: statistics.median(values) for name, values in rates.items()}
        return results | _health_seconds(daemon)


async def through_daemon(address: str, prompts: Prompts, count: int) -> tuple[float, int]:
    async with AsyncClient(address) as client, Scheduler(client, prefix_caching=False) as scheduler:
        started = time.perf_counter()
        jobs = (complete(scheduler, prompt, max_tokens=count) for prompt in prompts)
        tokens = sum(map(len, await asyncio.gather(*jobs)))
        return time.perf_counter() - started, tokens


def _in_process(folder: Path) -> Engine:
    """The same planner and runner, with a function call where gRPC and the ring would be."""
    settings = Settings(model=str(folder), **SETTINGS)
    model = read_model(folder, None)
    topology = make_topology(settings.layout, model.shape)
    backend = TorchBackend(make_spec(settings, model, topology), Placement(0, 1, 0, 1, 0))
    kv = backend.allocate(backend.load().device_blocks)
    info = make_info(Plan(settings, model, topology, backend.spec), kv)

    def run(prompts: Prompts, count: int) -> tuple[float, int]:
        planner = Planner(info, prefix_caching=False)
        runner = Runner(backend, BlockMover(backend, kv), kv)
        outputs: list[Any] = []
        started = time.perf_counter()
        for prompt in prompts:
            planner.add(prompt, pb.Sampling(max_tokens=count), outputs.append)
        while len(planner):
            for message in planner.plan():
                if isinstance(message, pb.Step):
                    planner.apply(runner.run(pb.RunRequest(step=message)).result)
                else:
                    runner.run(pb.RunRequest(cleanup=message))
        seconds = time.perf_counter() - started
        return seconds, sum(len(each.token_ids) for each in outputs if isinstance(each, Output))

    return run


def _transformers(folder: Path) -> Engine:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig()

    @torch.inference_mode()
    def run(prompts: Prompts, count: int) -> tuple[float, int]:
        ids, options = torch.tensor(prompts), GenerationConfig(max_new_tokens=count)
        started = time.perf_counter()
        output = model.generate(ids, generation_config=options, attention_mask=torch.ones_like(ids))
        return time.perf_counter() - started, output.numel() - ids.numel()

    return run


def _health_seconds(daemon: Any) -> dict[str, float]:
    """The whole command, as the median of five: with the daemon idle, and in a long prefill."""

    def timed() -> float:
        started = time.perf_counter()
        daemon.cli("health").check_returncode()
        return time.perf_counter() - started

    idle = statistics.median(timed() for _ in range(5))
    with daemon.client.open() as stream:
        for id_ in range(2):
            sequence = pb.NewSequence(id=id_, token_ids=range(2048), block_ids=range(128))
            stream.send(prefill(sequence))
        busy = statistics.median(timed() for _ in range(5))
        if not daemon.client.status().groups[0].requests_in_flight:
            raise RuntimeError("the prefill ended before the health checks did")
    return {"health_idle": idle, "health_in_prefill": busy}
