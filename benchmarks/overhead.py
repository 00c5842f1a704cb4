"""What the daemon itself costs, on a backend that stands for a device and uses no CPU."""

import dataclasses
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.figures import Figure, amount, ratio, rounds
from stepring import StepStream
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill, run_daemon

ROUNDS = 5
ROWS, FULL_BATCH = 16, 256
WARM_UP_STEPS, WAIT_STEPS = 20, 600
STEP_SECONDS = 0.005
IDLE_SECONDS = 2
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


def pipelined(
    stream: StepStream, steps: int, rows: int = ROWS, depth: int = 2
) -> Iterator[pb.StepResult]:
    """Decodes `rows` sequences, and replaces them every 4000 steps."""
    ids = range(rows)
    start = prefill(*(pb.NewSequence(id=n, token_ids=[1], block_ids=[n]) for n in ids))
    decode = pb.Step(sequence_ids=ids)
    for number in range(steps):
        if number % 4000 == 0:
            stream.send(pb.Cleanup(sequence_ids=ids))
        stream.send(decode if number % 4000 else start)
        while stream.in_flight >= (depth if number < steps - 1 else 1):
            response = stream.receive()
            if response.HasField("result") and len(response.result.token_ids) == rows:
                yield response.result
            elif response.WhichOneof("outcome"):
                raise RuntimeError(f"a step failed: {response}")


def cpu_seconds(*pids: int) -> float:
    """From the scheduler's own count, which is finer than clock ticks."""
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def wait_between_steps() -> Iterator[Figure]:
    """Against the 5 ms that the device takes, which leaves out the worker's own work in a step."""
    step_us = STEP_SECONDS * 1e6
    waits, beyond = [], []
    options = {"step_seconds": STEP_SECONDS}
    with null_daemon(backend_options=options, kv_blocks=FULL_BATCH) as daemon:
        for _ in range(rounds(ROUNDS)):
            with daemon.client.open() as stream:
                steps = pipelined(stream, WARM_UP_STEPS + WAIT_STEPS, FULL_BATCH)
                us = np.array([(each.wait_ns, each.run_ns) for each in steps])[WARM_UP_STEPS:] / 1e3
            waits.append(us[:, 0])
            beyond.append(np.median(us.sum(axis=1)) - step_us)
    for rank, most in (50, 1), (99, 10):
        shares = [100 * np.percentile(each, rank) / step_us for each in waits]
        measure = f"worker's wait between steps, batch {FULL_BATCH}, p{rank}"
        yield amount(measure, shares, "% of 5 ms", at_most=most)
    # Work that only moved from the wait into the step would show here.
    yield amount("a step and its wait, beyond the device's 5 ms, p50", beyond, "us")


def idle_and_death() -> Iterator[Figure]:
    shares = []
    with null_daemon(backend_options={"step_seconds": STEP_SECONDS}) as daemon:
        pids = [daemon.process.pid, *(p.pid for p in psutil.Process(daemon.process.pid).children())]
        with daemon.client.open() as stream:
            list(pipelined(stream, 100))
            for _ in range(rounds(ROUNDS)):
                before = cpu_seconds(*pids)
                time.sleep(IDLE_SECONDS)
                shares.append(100 * (cpu_seconds(*pids) - before) / IDLE_SECONDS)
    yield amount("idle daemon and worker", shares, "% of a core", at_most=1)
    ms = _death_notices()
    figure = amount("SIGKILL until the step fails, the worst", ms, "ms", at_most=100)
    yield dataclasses.replace(figure, value=figure.high)


def cost_by_workers() -> Iterator[Figure]:
    """The daemon's CPU time for each 5 ms step."""
    costs: dict[str, list[float]] = {"16 workers": [], "one": []}
    options = {"step_seconds": STEP_SECONDS}
    with (
        null_daemon(backend_options=options) as one,
        null_daemon(backend_options=options, tp=16) as sixteen,
    ):
        for _ in range(rounds(ROUNDS)):
            for name, daemon in ("one", one), ("16 workers", sixteen):
                with daemon.client.open() as stream:
                    before = cpu_seconds(daemon.process.pid)
                    steps = sum(1 for _ in pipelined(stream, 400))
                    costs[name].append((cpu_seconds(daemon.process.pid) - before) / steps * 1e6)
    yield ratio("daemon's CPU per step, 16 workers / 1", *costs.items(), "us", at_most=2)


def _death_notices() -> list[float]:
    """Milliseconds from SIGKILL of a busy worker until the scheduler has the error."""
    times = []
    with null_daemon(backend_options={"step_seconds": 0.2}) as daemon:
        for _ in range(rounds(10)):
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
                times.append((time.perf_counter() - killed) * 1000)
    return times


def soak() -> Iterator[Figure]:
    """Growth of the daemon and its worker together, from step 100,000 to step 1,000,000."""
    with null_daemon() as daemon, daemon.client.open() as stream:
        processes = [psutil.Process(pid) for pid in (daemon.process.pid, *daemon.worker_pids)]
        samples = [
            (sum(p.memory_info().rss for p in processes), sum(p.num_fds() for p in processes))
            for done, _ in enumerate(pipelined(stream, SOAK_STEPS, depth=16), 1)
            if done in (SOAK_SETTLED, SOAK_STEPS)
        ]
    (memory_then, fds_then), (memory_now, fds_now) = samples
    now, then = ("at the end", [memory_now / 2**20]), ("at first", [memory_then / 2**20])
    yield ratio("memory, at step 1,000,000 / at 100,000", now, then, "MiB", at_most=1.01)
    yield amount("descriptors gained meanwhile", [fds_now - fds_then], "", at_most=0)
