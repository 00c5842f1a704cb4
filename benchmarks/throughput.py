"""Tokens/s on SmolLM2: through the daemon, the same backend in process, and transformers."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.figures import Figure, amount, rounds
from benchmarks.held import Engine, Prompts, held
from benchmarks.in_process import SETTINGS
from benchmarks.race import compare, race, through_daemon
from executor.cli.generate import STREAM_INTERVAL
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import prefill, run_daemon
from workers.platform.process import SHORT_SPIN

ROUNDS = 5


def figures() -> Iterator[Figure]:
    """With a token a step, and then with both sides filling the interval of `stepring generate`."""
    folder = smollm2()
    for how, interval in ("", 0), (" with a stream interval", STREAM_INTERVAL):
        direct = held(
            Path(sys.executable), "benchmarks.in_process", folder, interval, environment=SHORT_SPIN
        )
        with run_daemon(folder, **SETTINGS) as daemon, direct as in_process:
            engines = {f"gRPC{how}": through_daemon(daemon.address, interval)}
            rates = race(engines | {"in process": in_process}, rounds(ROUNDS))
        yield from compare(rates, f"gRPC{how}", "in process", 0.97, 0.97)


def against_transformers() -> Iterator[Figure]:
    folder = smollm2()
    with run_daemon(folder, **SETTINGS) as daemon:
        engines = {"gRPC": through_daemon(daemon.address), "transformers": _transformers(folder)}
        yield from compare(race(engines, rounds(ROUNDS)), "gRPC", "transformers", 1, 1)
        yield from _health(daemon)


def _transformers(folder: Path) -> Engine:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig()

    @torch.inference_mode()
    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        ids, options = torch.tensor(prompts), GenerationConfig(max_new_tokens=count)
        started = time.perf_counter()
        output = model.generate(ids, generation_config=options, attention_mask=torch.ones_like(ids))
        return time.perf_counter() - started, output[:, ids.shape[1] :].tolist()

    return run


def _health(daemon: Any) -> Iterator[Figure]:
    """The whole command, with the daemon idle, and in a long prefill."""

    def timed() -> float:
        started = time.perf_counter()
        daemon.cli("health").check_returncode()
        return time.perf_counter() - started

    idle = [timed() for _ in range(rounds(ROUNDS))]
    with daemon.client.open() as stream:
        for id_ in range(8):
            sequence = pb.NewSequence(id=id_, token_ids=range(2048), block_ids=range(128))
            stream.send(prefill(sequence))
        busy = [timed() for _ in range(rounds(ROUNDS))]
        if not daemon.client.status().groups[0].requests_in_flight:
            raise RuntimeError("the prefill ended before the health checks did")
    yield amount("`stepring health` when idle", idle, "s", at_most=0.5)
    yield amount("`stepring health` in a long prefill", busy, "s", at_most=0.5)
