"""Runs the benchmarks, and prints each figure beside its target. Use a quiet machine."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import (
    burst,
    layerwise,
    overhead,
    recovery,
    ring,
    throughput,
    transfer,
    vllm_executor,
    weights,
)
from benchmarks.race import BATCHES
from executor.cli.table import print_table

VLLM_PYTHON = Path(__file__).parents[1] / ".venv-vllm/bin/python"


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> dict[str, str]:
        target, verdict = "none", ""
        if self.at_least is not None:
            target, verdict = f">= {self.at_least:g}", _verdict(self.value >= self.at_least)
        elif self.at_most is not None:
            target, verdict = f"<= {self.at_most:g}", _verdict(self.value <= self.at_most)
        value = f"{self.value:.3g}"
        return {"measure": self.measure, "value": value, "target": target, "": verdict} | {
            "from": self.detail
        }


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def ratio(measure: str, over: float, under: float, unit: str, **target: float | None) -> Figure:
    return Figure(measure, over / under, f"{over:.4g} / {under:.4g} {unit}", **target)


def ring_round_trip() -> Iterator[Figure]:
    runs = [ring.measure(str(VLLM_PYTHON)) for _ in range(5)]
    us = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    slow, fast = us["vllm_message_queue"], us["ring_spinning"]
    yield ratio("1 KiB round trip, MessageQueue / spinning ring", slow, fast, "us", at_least=20)
    slow, fast = us["zeromq_ipc"], us["ring_asleep"]
    yield ratio("1 KiB round trip, ZeroMQ ipc / sleeping ring", slow, fast, "us", at_least=4)


def daemon_overhead() -> Iterator[Figure]:
    found = overhead.idle_and_wait()
    idle = found["idle_share_of_a_core"] * 100
    yield Figure("idle daemon and worker, % of a core", idle, at_most=1)
    wait, step = found["wait_us"], found["step_us"]
    yield ratio("worker's wait / its 5 ms step, p50", wait, step, "us", at_most=0.01)
    yield Figure("SIGKILL until the step fails, ms", overhead.death_notice(), at_most=100)


def many_workers() -> Iterator[Figure]:
    us = overhead.cost_by_workers()
    yield ratio("daemon's CPU per step, 16 workers / 1", us["16"], us["1"], "us", at_most=2)


def tokens_per_second() -> Iterator[Figure]:
    found = throughput.measure()
    for other, least in ("in_process", 0.95), ("transformers", 1):
        for batch in BATCHES:
            ours, theirs = (found[f"{name}_batch_{batch}"] for name in ("grpc", other))
            measure = f"gRPC / {other.replace('_', ' ')}, batch {batch}"
            yield ratio(measure, ours, theirs, "tokens/s", at_least=least)
    yield Figure("`stepring health` when idle, s", found["health_idle"], at_most=0.5)
    yield Figure("`stepring health` in a long prefill, s", found["health_in_prefill"], at_most=0.5)


def vllm_backend() -> Iterator[Figure]:
    found = vllm_executor.measure(VLLM_PYTHON)
    for batch in BATCHES:
        ours, theirs = (found[f"{name}_batch_{batch}"] for name in ("stepring", "vllm_mp"))
        measure = f"vllm backend / vLLM's mp executor, batch {batch}"
        yield ratio(measure, ours, theirs, "tokens/s", at_least=1)


def weight_memory() -> Iterator[Figure]:
    mib = weights.measure()
    for tp in weights.SIZES[1:]:
        measure = f"a rank's weight memory, tp {tp} / tp 1"
        yield ratio(measure, mib[f"tp{tp}"], mib["tp1"], "MiB", at_most=round(1.15 / tp, 3))


def kv_transfer() -> Iterator[Figure]:
    for transport in ("grpc", "mooncake"):
        found = transfer.measure_apart(transport)
        ours, bare = found["pull_gb_s"], found["bare_gb_s"]
        yield ratio(f"a pull / bare {transport}", ours, bare, "GB/s", at_least=0.9)
        large, usual = found["large_mib"], found["usual_mib"]
        measure = f"workers' peak memory, {transport} pull of 10x the size / usual"
        yield ratio(measure, large, usual, "MiB", at_most=1.1)


def burst_of_prompts() -> Iterator[Figure]:
    ms = burst.measure()
    for name in ("p50", "p99"):
        measure = f"time between tokens in a burst, {name}, P/D / one instance"
        yield ratio(measure, ms[f"pd_{name}"], ms[f"one_{name}"], "ms")


def recovery_time() -> Iterator[Figure]:
    seconds = recovery.measure(VLLM_PYTHON)
    ours, theirs = seconds["stepring"], seconds["vllm_restart"]
    yield Figure("SIGKILL until the next token, s", ours, at_most=2)
    yield ratio("restarting vLLM / that", theirs, ours, "s", at_least=20)


def layerwise_overlap() -> Iterator[Figure]:
    found = layerwise.measure()
    # One step's requests have to be split in two, which shows what overlap costs. It has no target.
    for requests, least in (2 * layerwise.BATCH, 1.3), (layerwise.BATCH, None):
        measure = f"layerwise, overlap / none, {requests} requests, {found['step_ms']:.0f} ms added"
        ours, theirs = found[f"overlap_{requests}"], found[f"serial_{requests}"]
        yield ratio(measure, ours, theirs, "tokens/s", at_least=least)


def million_steps() -> Iterator[Figure]:
    found = overhead.soak()
    now, then = found["mib_now"], found["mib_then"]
    yield ratio("memory, at step 1,000,000 / at 100,000", now, then, "MiB", at_most=1.01)
    yield Figure("descriptors gained meanwhile", found["fds"], at_most=0)


BENCHMARKS: dict[str, Callable[[], Iterator[Figure]]] = {
    "ring": ring_round_trip,
    "overhead": daemon_overhead,
    "workers": many_workers,
    "throughput": tokens_per_second,
    "vllm": vllm_backend,
    "weights": weight_memory,
    "transfer": kv_transfer,
    "burst": burst_of_prompts,
    "recovery": recovery_time,
    "layerwise": layerwise_overlap,
    "soak": million_steps,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    figures: list[Figure] = []
    try:
        for name in names:
            print(f"running {name}", file=sys.stderr)
            with contextlib.redirect_stdout(sys.stderr):
                figures += BENCHMARKS[name]()
    finally:
        print_table([figure.row() for figure in figures])


if __name__ == "__main__":
    main()
