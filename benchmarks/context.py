"""What a decode step costs on the wire and in the daemon, at one context and at ten times that.

The reference scheduler's planner makes the steps, so they bring new blocks as real ones do.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.overhead import cpu_seconds, null_daemon
from stepring.scheduler.planner import Planner
from stepring.v1 import executor_pb2 as pb

ROUNDS, STEPS = 7, 480
ROWS, BLOCK_SIZE, SHORT, LONG = 16, 16, 1024, 10240
# "The same" leaves room for the longer varints of larger block ids, and for a timer's noise.
MEASURES = {"bytes": ("bytes", 1.01), "daemon CPU time": ("us", 1.1), "worker time": ("us", None)}


def figures() -> Iterator[Figure]:
    found = defaultdict(list)
    sizes = {"block_size": BLOCK_SIZE, "kv_blocks": 2 * ROWS * LONG // BLOCK_SIZE}
    with null_daemon(max_step_tokens=ROWS * LONG, **sizes) as daemon:
        for turn in range(rounds(ROUNDS)):
            for context in (LONG, SHORT) if turn % 2 else (SHORT, LONG):
                for name, value in zip(MEASURES, _decode(daemon, context), strict=True):
                    found[name, context].append(value)
    for name, (unit, most) in MEASURES.items():
        over, under = ((f"at {context:,}", found[name, context]) for context in (LONG, SHORT))
        yield ratio(f"a decode step's {name}, at 10x the context", over, under, unit, at_most=most)


def _decode(daemon: Any, context: int) -> tuple[float, float, float]:
    """For each step: the bytes both ways, the daemon's CPU time, and the worker's median time."""
    planner = Planner(daemon.client.info(), prefix_caching=False)
    for _ in range(ROWS):
        planner.add([1] * context, pb.Sampling(), lambda _: None)
    with daemon.client.open() as stream:

        def run_step() -> tuple[pb.Step, pb.StepResult]:
            [step] = planner.plan()
            planner.apply(result := stream.run(step))
            if len(result.token_ids) != ROWS:
                raise RuntimeError(f"a step did not give each sequence a token: {result}")
            return step, result

        run_step()  # the prompts
        before = cpu_seconds(daemon.process.pid)
        steps = [run_step() for _ in range(STEPS)]
        cpu = cpu_seconds(daemon.process.pid) - before
    sent = sum(step.ByteSize() + result.ByteSize() for step, result in steps)
    return sent / STEPS, cpu / STEPS * 1e6, statistics.median(r.run_ns for _, r in steps) / 1000
