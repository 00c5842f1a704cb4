"""The program of an engine that has the torch backend in its own process."""

import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.held import Engine, Prompts, serve
from executor.config.settings import Settings
from executor.config.topology import make_topology
from executor.plan import Plan, make_info, make_spec
from stepring import Output
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb
from tests.resolved import read_model
from workers.backends.torch import TorchBackend
from workers.engine.runner import Runner
from workers.engine.swap import BlockMover
from workers.placement import Placement

SETTINGS: dict[str, Any] = {"device": "cpu", "dtype": "float32", "kv_blocks": 256}


def load(folder: Path, stream_interval: float) -> Engine:
    """The same planner and runner, with a function call where gRPC and the ring would be."""
    settings = Settings(model=str(folder), **SETTINGS)
    model = read_model(folder)
    topology = make_topology(settings.layout, model.shape)
    backend = TorchBackend(make_spec(settings, model, topology), Placement(0, 1, 0, 1, 0))
    kv = backend.allocate(backend.load().device_blocks)
    info = make_info(Plan(settings, model, topology, backend.spec))
    info.kv.CopyFrom(kv)

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        planner = Planner(info, prefix_caching=False, stream_interval=stream_interval)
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


if __name__ == "__main__":
    fd, folder, interval = sys.argv[1:]
    serve(fd, load(Path(folder), float(interval)))
