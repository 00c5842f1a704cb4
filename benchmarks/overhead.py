"""What the daemon itself costs, on a backend that stands for a device and uses no CPU."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from stepring import StepStream
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill, run_daemon

ROWS = 16
STEP_SECONDS = 0.005
IDLE_SECONDS = 10
SOAK_STEPS, SOAK_SETTLED = 1_000_000, 100_000


@contextmanager
def null_daemon(**settings: object) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_attention_heads": 16, "max_position_embeddings": 1 << 20}
        model = tiny_checkpoint(Path(folder), "llama", **shape)
        # One block holds any sequence here, so that a decode step is the same throughout.
        settings = {"backend": "tests.doubles:NullBackend", "block_size": 4096} | settings
        with run_daemon(model, **settings) as daemon:
            yield daemon


def pipelined(stream: StepStream, steps: int, depth: int = 2) -> Iterator[pb.StepResult]:
    """Decodes ROWS sequences, and replaces them every 4000 steps."""
    ids = range(ROWS)
    start = prefill(*(pb.NewSequence(id=n, token_ids=[1], block_ids=[n]) for n in ids))
    decode = pb.Step(sequence_ids=ids)
    for number in range(steps):
        if number % 4000 == 0:
            stream.send(pb.Cleanup(sequence_ids=ids))
        stream.send(decode if number % 4000 else start)
        while stream.in_flight >= (depth if number < steps - 1 else 1):
            response = stream.receive()
            if response.HasField("result") and len(response.result.token_ids) == ROWS:
                yield response.result
            elif response.WhichOneof("outcome"):
                raise RuntimeError(f"a step failed: {response}")


def cpu_seconds(*pids: int) -> float:
    """From the scheduler's own count, which is finer than clock ticks."""
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def idle_and_wait() -> dict[str, float]:
    with null_daemon(backend_options={"step_seconds": STEP_SECONDS}) as daemon:
        pids = [daemon.process.pid, *(p.pid for p in psutil.Process(daemon.process.pid).children())]
        with daemon.client.open() as stream:
            results = list(pipelined(stream, 1000))
            before = cpu_seconds(*pids)
            time.sleep(IDLE_SECONDS)
            idle = (cpu_seconds(*pids) - before) / IDLE_SECONDS
    return {
        "idle_share_of_a_core": idle,
        "wait_us": statistics.median(result.wait_ns for result in results) / 1000,
        "step_us": statistics.median(result.run_ns for result in results) / 1000,
    }


def cost_by_workers() -> dict[str, float]:
    """The daemon's CPU time for each 5 ms step, in microseconds."""
    costs: dict[str, list[float]] = {"1": [], "16": []}
    options = {"step_seconds": STEP_SECONDS}
    with (
        null_daemon(backend_options=options) as one,
        null_daemon(backend_options=options, tp=16) as sixteen,
    ):
        for _ in range(5):
            for name, daemon in ("1", one), ("16", sixteen):
                with daemon.client.open() as stream:
                    before = cpu_seconds(daemon.process.pid)
                    steps = sum(1 for _ in pipelined(stream, 400))
                    costs[name].append((cpu_seconds(daemon.process.pid) - before) / steps * 1e6)
    return {name: statistics.median(values) for name, values in costs.items()}


def death_notice() -> float:
    """Milliseconds from SIGKILL of a busy worker until the scheduler has the error; the worst."""
    times = []
    with null_daemon(backend_options={"step_seconds": 0.2}) as daemon:
        for _ in range(10):
            daemon.wait_ready()
            with daemon.client.open() as stream:
                stream.run(pb.Step(dummy=True))
                [pid] = daemon.worker_pids
                stream.send(pb.Step(dummy=True))
                time.sleep(0.05)
                killed = time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                if "SIGKILL" not in stream.receive().error.message:
                    raise RuntimeError("the step did not fail with the worker's death")
                times.append(time.perf_counter() - killed)
    return max(times) * 1000


def soak() -> dict[str, float]:
    """Growth of the daemon and its worker together, from step 100,000 to step 1,000,000."""
    with null_daemon() as daemon, daemon.client.open() as stream:
        processes = [psutil.Process(pid) for pid in (daemon.process.pid, *daemon.worker_pids)]
        samples = [
            (sum(p.memory_info().rss for p in processes), sum(p.num_fds() for p in processes))
            for done, _ in enumerate(pipelined(stream, SOAK_STEPS, depth=16), 1)
            if done in (SOAK_SETTLED, SOAK_STEPS)
        ]
    (memory_then, fds_then), (memory_now, fds_now) = samples
    return {
        "mib_then": memory_then / 2**20,
        "mib_now": memory_now / 2**20,
        "fds": fds_now - fds_then,
    }
