"""Races stepring against `vllm serve` on one device, and prints the table. Use a quiet machine."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks import machine, report
from benchmarks.catalog import unwind_on_sigterm
from benchmarks.device import shapes
from benchmarks.device.compare import LIKE_FOR_LIKE, PEER, Rounds, compare
from benchmarks.device.loads import LOADS, SMOKE_LOADS
from benchmarks.device.measure import measure
from benchmarks.device.preflight import CannotRace, check_device
from benchmarks.device.systems import SYSTEMS, Setup
from executor.cli.table import print_pairs, print_table

ROUNDS = 5
PACKAGES = ("vllm", "triton", "flashinfer-python", "vllm-ascend", "torch-npu")


def main() -> int:
    flags = _flags()
    unwind_on_sigterm()
    try:
        with tempfile.TemporaryDirectory() as folder:
            shapes.config("tiny").save_pretrained(folder)
            facts = check_device(flags.device, flags.model or Path(folder))
    except CannotRace as error:
        sys.exit(f"bench-device: {error}")
    device = facts.pop("kind")
    hardware, versions = facts | machine.hardware(), machine.versions(*PACKAGES)
    results = {}
    try:
        for label, model in _models(flags, device):
            for name, result in _race(label, model, device, hardware, versions, flags):
                results[name] = result
                report.record(flags.output, name, result)
    finally:
        print_pairs(hardware | versions)
        print_table(report.rows(results))
    print(f"\nThe results and the servers' logs are in {flags.output}")
    return int(any(result.error for result in results.values()))


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    known = ", ".join([*SYSTEMS, *shapes.SHAPES])
    parser.add_argument("names", nargs="*", help=f"systems and shapes, of {known}")
    parser.add_argument("--device", choices=("cuda", "npu", "cpu"), help="cpu is a smoke run")
    parser.add_argument("--model", type=Path, help="a model's folder, in place of the shapes")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--output", type=Path, default=machine.ROOT / "build/bench-device")
    flags = parser.parse_args()
    if unknown := set(flags.names) - SYSTEMS.keys() - shapes.SHAPES.keys():
        parser.error(f"there is no system or shape {unknown.pop()}; choose from {known}")
    if flags.rounds < 1:
        parser.error("--rounds starts at 1")
    flags.shapes = [name for name in shapes.SHAPES if name in flags.names]
    # The peer always runs, and first, since a ratio counts only within one run.
    chosen = [name for name in flags.names if name in SYSTEMS] or SYSTEMS
    flags.systems = list(dict.fromkeys([PEER, *chosen]))
    if flags.model:
        flags.model = flags.model.absolute()
        if flags.shapes:
            parser.error("give a model or shapes, not both")
        if not (flags.model / "config.json").exists():
            parser.error(f"{flags.model} is not a model's folder: it has no config.json")
    return flags


def _models(flags: argparse.Namespace, device: str) -> Iterator[tuple[str, Path]]:
    if flags.model:
        yield flags.model.name, flags.model
        return
    for shape in flags.shapes or (["tiny"] if device == "cpu" else ["0.6b", "8b"]):
        folder = flags.output.absolute() / "models" / shape
        print(f"preparing {folder}", file=sys.stderr)
        yield shape, shapes.checkpoint(shape, folder)


def _race(
    label: str,
    model: Path,
    device: str,
    hardware: dict[str, Any],
    versions: dict[str, str],
    flags: argparse.Namespace,
) -> Iterator[tuple[str, report.Result]]:
    config = AutoConfig.from_pretrained(model).get_text_config()
    loads = []
    for load in SMOKE_LOADS if device == "cpu" else LOADS:
        if load.length <= getattr(config, "max_position_embeddings", load.length):
            loads.append(load)
        else:
            print(f"leaving out {load.name}, which is too long for {label}", file=sys.stderr)
    if not loads:
        sys.exit(f"bench-device: no load fits in the context of {label}")
    longest = max(load.length for load in loads)
    found: dict[str, Rounds] = {}
    for system in flags.systems:
        name, started = f"{label} {system}", time.monotonic()
        print(f"running {name}", file=sys.stderr)
        logs = flags.output / "logs" / label / system
        setup = Setup(model, device, longest, hardware["step tokens"], logs)
        found[system], error = measure(
            SYSTEMS[system], setup, loads, config.vocab_size, flags.rounds
        )
        has_targets = system == LIKE_FOR_LIKE and device != "cpu"
        figures = list(compare(system, found[system], found[PEER], has_targets))
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        seconds = round(time.monotonic() - started, 1)
        yield name, report.Result(figures, error, finished, seconds, hardware, versions)
