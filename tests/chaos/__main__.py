"""Strikes daemons under load with seeded faults. Exits 0 if nothing hung, differed or leaked.

The seed fixes the requests and the faults. Where in a step each one lands is up to the machine.
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

# As in tests/conftest.py, and before torch is imported.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from tests import queued, zygote
from tests.chaos.errors import Broken
from tests.chaos.faults import KINDS, plan
from tests.chaos.instance import run_instance
from tests.chaos.layouts import LAYOUTS, QUEUED
from tests.chaos.trial import REQUESTS, Trial
from tests.chaos.workload import write_models

BY_NAME = {kind.name: kind for kind in KINDS}
ENOUGH_TO_KEEP_KV = 24


def parse_flags():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="every kind comes once, first")
    parser.add_argument(
        "--backend", choices=["torch", "vllm"], default="torch", help="vllm needs its environment"
    )
    names = [each.name for each in LAYOUTS]
    parser.add_argument("--layout", choices=names, nargs="+", help="only their share of the faults")
    parser.add_argument("--kind", choices=BY_NAME, nargs="+", help="no other kinds")
    parser.add_argument("--patience", type=float, default=90, help="seconds that make a hang")
    parser.add_argument("--jobs", type=int, default=6, help="layouts that run at the same time")
    parser.add_argument("--exec", action="store_true", help="start each process without a zygote")
    parser.add_argument("--queued", action="store_true", help="on the doubled GPU, with overlap")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a good run too")
    return parser.parse_args()


@dataclass
class Report:
    outcomes: list = field(default_factory=list)  # each with its kind's and its layout's name
    totals: Counter = field(default_factory=Counter)
    failure: str = ""


def run_layout(layout, deck, flags, folder):
    """In a process of its own, so that all its descendants belong to this layout."""

    def random(purpose):
        return Random(f"{flags.seed} {layout.name} {purpose}")

    report, place, logs = Report(), f"{layout.name} before any fault", folder / layout.name
    try:
        with run_instance(layout, logs, random("load"), flags.patience, not flags.exec) as instance:
            trial, load = Trial(instance, random("requests")), instance.load
            for index, name in enumerate(deck):
                place = f"{layout.name} {index + 1}/{len(deck)} {name}"
                outcome = trial.suffer(BY_NAME[name], random(index))
                report.outcomes.append((name, layout.name, outcome))
                print(f"{place}: {outcome.seconds:.1f} s", flush=True)
            trial.end()
        report.totals.update(
            requests=load.finished, tokens=load.tokens, made=REQUESTS, tied=trial.near_ties
        )
    except Exception as error:
        again = f"--seed {flags.seed} --faults {flags.faults} --backend {flags.backend}"
        again += f" --layout {layout.name}" + " --queued" * flags.queued + " --exec" * flags.exec
        again += f" --kind {' '.join(flags.kind)}" if flags.kind else ""
        report.failure = (
            f"FAILED at {place}: {error if isinstance(error, Broken) else traceback.format_exc()}\n"
            f"  The logs are in {logs}\n  To repeat it: python -m tests.chaos {again}"
        )
        print(report.failure, flush=True)
    return report


def print_summary(reports, names, seconds):
    outcomes, totals = defaultdict(list), sum((each.totals for each in reports), Counter())
    for report in reports:
        for kind, layout, outcome in report.outcomes:
            outcomes[kind, layout].append(outcome)
    rows = [["", *names, "all", "new epoch", "KV kept", "median s", "worst s"]]
    for label, kinds in [*((kind.name, [kind]) for kind in KINDS), ("all", KINDS)]:
        cells = [[each for kind in kinds for each in outcomes[kind.name, name]] for name in names]
        if both := [each for cell in cells for each in cell]:
            times = [each.seconds for each in both]
            counts = [*map(len, cells), len(both), sum(each.ended_an_epoch for each in both)]
            counts.append(sum(each.kept_kv for each in both))
            rows.append([label, *counts, f"{statistics.median(times):.1f}", f"{max(times):.1f}"])
    print()
    for label, *cells in rows:
        print(f"{label:25}" + "".join(f"{cell:>10}" for cell in cells))
    print(
        "\nTimes run from a fault's start, through any outage or restart, until every DP group "
        "has run a step again.\n"
        f"{totals['requests']} requests and {totals['tokens']} tokens in {seconds:.0f} s, all as "
        "in the undisturbed run. Nothing hung or leaked.\n"
        f"{totals['tied']} of {totals['made']} distinct requests were left out for a near tie."
    )


def main():
    flags = parse_flags()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that each job cleans up
    kinds = [kind for kind in KINDS if kind.name in (flags.kind or BY_NAME)]
    layouts = [each for each in LAYOUTS if each.backend == flags.backend]
    decks = plan(Random(flags.seed), flags.faults, layouts, kinds)
    layouts = [e for e in layouts if decks.get(e.name) and e.name in (flags.layout or decks)]
    if not layouts:
        sys.exit("these flags leave no fault to run")
    if flags.queued:
        os.environ["PYTHONPATH"] = queued.search_path()
        layouts = [replace(each, sizes=QUEUED | each.sizes) for each in layouts]
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")).resolve(), time.monotonic()
    zygote.share()
    for family in {each.family for each in layouts}:
        write_models(folder / family, family)
    # Two nodes and the plug-in take longest, so they go first.
    jobs = [(e, [kind.name for kind in decks[e.name]], flags, folder) for e in reversed(layouts)]
    with multiprocessing.get_context("fork").Pool(min(flags.jobs, len(jobs))) as pool:
        reports = pool.starmap(run_layout, jobs, chunksize=1)
        pool.close()
        pool.join()
    if failures := [report.failure for report in reports if report.failure]:
        sys.exit("\n" + "\n".join(failures))
    print_summary(reports, [each.name for each in layouts], time.monotonic() - started)
    outcomes = [outcome for report in reports for *_, outcome in report.outcomes]
    if (
        len(outcomes) >= ENOUGH_TO_KEEP_KV
        and not flags.kind
        and not any(e.kept_kv for e in outcomes)
    ):
        sys.exit("no request went on from its KV, so that was not tested")
    if flags.keep:
        print(f"The logs are in {folder}")
    else:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
