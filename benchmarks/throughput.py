"""Tokens/s on SmolLM2: through the daemon, the same backend in process, and transformers."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.figures import Figure, amount, rounds
from benchmarks.held import Engine, Prompts
from benchmarks.race import compare, race, through_daemon
from executor.cli.generate import STREAM_INTERVAL
from executor.model import read_model
from executor.plan import Plan, make_info, make_spec
from executor.settings import Settings
from executor.topology import make_topology
from stepring import Output
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import prefill, run_daemon
from workers.backends.base import Placement
from workers.backends.torch import TorchBackend
from workers.runner import Runner
from workers.swap import BlockMover

ROUNDS = 5
SETTINGS: dict[str, Any] = {"device": "cpu", "dtype": "float32", "kv_blocks": 256}


def figures() -> Iterator[Figure]:
    folder = smollm2()
    with run_daemon(folder, **SETTINGS) as daemon:
        ours = {
            "gRPC": through_daemon(daemon.address),
            "gRPC with a stream interval": through_daemon(daemon.address, STREAM_INTERVAL),
        }
        rates = race(ours | {"in process": _in_process(folder)}, rounds(ROUNDS))
    for name in ours:
        yield from compare(rates, name, "in process", 0.97, 0.97)


def against_transformers() -> Iterator[Figure]:
    folder = smollm2()
    with run_daemon(folder, **SETTINGS) as daemon:
        engines = {"gRPC": through_daemon(daemon.address), "transformers": _transformers(folder)}
        yield from compare(race(engines, rounds(ROUNDS)), "gRPC", "transformers", 1, 1)
        yield from _health(daemon)


def _in_process(folder: Path) -> Engine:
    """The same planner and runner, with a function call where gRPC and the ring would be."""
    settings = Settings(model=str(folder), **SETTINGS)
    model = read_model(folder, None)
    topology = make_topology(settings.layout, model.shape)
    backend = TorchBackend(make_spec(settings, model, topology), Placement(0, 1, 0, 1, 0))
    kv = backend.allocate(backend.load().device_blocks)
    info = make_info(Plan(settings, model, topology, backend.spec), kv)

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        planner = Planner(info, prefix_caching=False)
        runner = Runner(backend, BlockMover(backend, kv), kv)
        outputs: list[list[Any]] = [[] for _ in prompts]
        started = time.perf_counter()
        for prompt, own in zip(prompts, outputs, strict=True):
            planner.add(prompt, pb.Sampling(max_tokens=count), own.append)
        while len(planner):
            for message in planner.plan():
                if isinstance(message, pb.Step):
                    planner.apply(runner.run(pb.RunRequest(step=message)).result)
                else:
                    runner.run(pb.RunRequest(cleanup=message))
        seconds = time.perf_counter() - started
        return seconds, [
            [token for each in own if isinstance(each, Output) for token in each.token_ids]
            for own in outputs
        ]

    return run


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
