"""Runs the benchmarks, and reports each figure beside its target. Use a quiet machine."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import machine, report
from benchmarks.catalog import BENCHMARKS, collect, unwind_on_sigterm
from executor.cli.table import print_table

NATIVE_FOLDERS = ("shm", "workers/kernels")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, help="at most so many rounds, for a smoke run")
    parser.add_argument(
        "--output",
        type=Path,
        default=machine.ROOT / "build/bench",
        help="the folder for the results, which keeps those of the benchmarks that are not run",
    )
    parser.add_argument("--baseline", type=Path, help="another checkout, which `tokens` also races")
    flags = parser.parse_args()
    if unknown := set(flags.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    if flags.rounds is not None:
        if flags.rounds < 1:
            parser.error("--rounds starts at 1")
        os.environ["BENCH_ROUNDS"] = str(flags.rounds)
    if flags.baseline:
        # What it lacks would come from the stepring that is installed, and nobody would notice.
        if not all(any((flags.baseline / each).glob("*.so")) for each in NATIVE_FOLDERS):
            parser.error(
                f"{flags.baseline} is not a built checkout of stepring; "
                f"in one, run {sys.executable} setup.py build_ext --inplace"
            )
        os.environ["BENCH_BASELINE"] = str(flags.baseline.resolve())

    unwind_on_sigterm()
    results = {}
    try:
        for name in flags.names or BENCHMARKS:
            print(f"running {name}", file=sys.stderr)
            results[name] = _run(name)
            report.record(flags.output, name, results[name])
    finally:
        print_table(report.rows(results))
    drawn = _draw_chart(flags.output)
    print(f"\nThe results are in {flags.output}")
    return int(not drawn or any(result.error for result in results.values()))


def _draw_chart(folder: Path) -> bool:
    """False if that failed. Without matplotlib's environment, there is nothing to fail."""
    if not (machine.TOOLS_PYTHON.parents[1] / ".installed").exists():
        print("There is no chart without matplotlib, which `make venv-bench` installs")
        return True
    command = [machine.TOOLS_PYTHON, "-m", "benchmarks.chart", folder.absolute()]
    return not subprocess.run(command, cwd=machine.ROOT, timeout=300).returncode


def _run(name: str) -> report.Result:
    """In a process of its own, so that neither its threads nor a crash reach the next one."""
    versions, started = machine.versions() | machine.peer_versions(), time.monotonic()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), unwind_on_sigterm) as pool:
        try:
            figures, error = pool.submit(collect, BENCHMARKS[name]).result()
        except BrokenExecutor:
            figures, error = [], "its process died"
    finished = datetime.now(UTC).isoformat(timespec="seconds")
    seconds = round(time.monotonic() - started, 1)
    return report.Result(figures, error, finished, seconds, machine.hardware(), versions)


if __name__ == "__main__":
    sys.exit(main())
