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

from tests import queued
from tests.chaos.errors import Broken
from tests.chaos.faults import KINDS, plan
from tests.chaos.instance import LAYOUTS, QUEUED, run_instance
from tests.chaos.trial import REQUESTS, Trial
from tests.checkpoints import tiny_checkpoint
from tests.reference import Reference

BY_NAME = {kind.name: kind for kind in KINDS}


def parse_flags():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="24 cover every kind and layout")
    parser.add_argument(
        "--layout", choices=[each.name for each in LAYOUTS], help="only its share of the faults"
    )
    parser.add_argument("--kind", choices=BY_NAME, help="no other kind")
    parser.add_argument("--patience", type=float, default=90, help="seconds that make a hang")
    parser.add_argument("--jobs", type=int, default=3, help="layouts that run at the same time")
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
    model = tiny_checkpoint(logs / "model", layout.family)
    try:
        with run_instance(layout, model, logs, random("load"), flags.patience) as instance:
            trial, load = Trial(instance, Reference(model), random("requests")), instance.load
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
        again = f"--seed {flags.seed} --faults {flags.faults} --layout {layout.name}"
        again += f" --kind {flags.kind}" if flags.kind else ""
        again += " --queued" * flags.queued
        report.failure = (
            f"FAILED at {place}: {error if isinstance(error, Broken) else traceback.format_exc()}\n"
            f"  The logs are in {logs}\n  To repeat it: python -m tests.chaos {again}"
        )
        print(report.failure, flush=True)
    return report


def print_summary(reports, seconds):
    outcomes, totals = defaultdict(list), sum((each.totals for each in reports), Counter())
    for report in reports:
        for kind, layout, outcome in report.outcomes:
            outcomes[kind, layout].append(outcome)
    names = [layout.name for layout in LAYOUTS]
    rows = [["", *names, "all", "new epoch", "median s", "worst s"]]
    for label, kinds in [*((kind.name, [kind]) for kind in KINDS), ("all", KINDS)]:
        cells = [[each for kind in kinds for each in outcomes[kind.name, name]] for name in names]
        if both := [each for cell in cells for each in cell]:
            times = [each.seconds for each in both]
            counts = [*map(len, cells), len(both), sum(each.ended_an_epoch for each in both)]
            rows.append([label, *counts, f"{statistics.median(times):.1f}", f"{max(times):.1f}"])
    print()
    for label, *cells in rows:
        print(f"{label:24}" + "".join(f"{cell:>10}" for cell in cells))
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
    kinds = [kind for kind in KINDS if flags.kind in (None, kind.name)]
    decks = plan(Random(flags.seed), flags.faults, kinds)
    layouts = [e for e in LAYOUTS if decks.get(e.name) and flags.layout in (None, e.name)]
    if not layouts:
        sys.exit("these flags leave no fault to run")
    if flags.queued:
        os.environ["PYTHONPATH"] = queued.search_path()
        layouts = [replace(each, sizes=QUEUED | each.sizes) for each in layouts]
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    # Two nodes take longest, so they go first.
    jobs = [(e, [kind.name for kind in decks[e.name]], flags, folder) for e in reversed(layouts)]
    with multiprocessing.get_context("fork").Pool(min(flags.jobs, len(jobs))) as pool:
        reports = pool.starmap(run_layout, jobs, chunksize=1)
        pool.close()
        pool.join()
    if failures := [report.failure for report in reports if report.failure]:
        sys.exit("\n" + "\n".join(failures))
    print_summary(reports, time.monotonic() - started)
    if flags.keep:
        print(f"The logs are in {folder}")
    else:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
