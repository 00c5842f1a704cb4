"""Strikes daemons under load with seeded faults. Exits 0 if nothing hung, differed or leaked.

The seed fixes the requests and the faults. Where in a step each one lands is up to the machine.
"""

import argparse
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

# As in tests/conftest.py, and before torch is imported.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from tests.chaos.errors import Broken
from tests.chaos.faults import KINDS, plan
from tests.chaos.instance import LAYOUTS, run_instance
from tests.chaos.trial import REQUESTS, Trial
from tests.checkpoints import tiny_checkpoint
from tests.reference import Reference


def parse_flags():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="20 cover every kind and layout")
    parser.add_argument(
        "--layout", choices=[each.name for each in LAYOUTS], help="only its share of the faults"
    )
    parser.add_argument("--kind", choices=[each.name for each in KINDS], help="no other kind")
    parser.add_argument("--patience", type=float, default=90, help="seconds that make a hang")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a good run too")
    return parser.parse_args()


def run_layout(layout, deck, flags, folder, outcomes, totals):
    def random(purpose):
        return Random(f"{flags.seed} {layout.name} {purpose}")

    model = tiny_checkpoint(folder / layout.family, layout.family)
    logs = folder / layout.name
    with run_instance(layout, model, logs, random("load"), flags.patience) as instance:
        trial = Trial(instance, Reference(model), random("requests"))
        for index, kind in enumerate(deck):
            print(f"{layout.name} {index + 1}/{len(deck)} {kind.name}", end="", flush=True)
            outcome = trial.suffer(kind, random(index))
            outcomes[kind.name, layout.name].append(outcome)
            print(f": {outcome.seconds:.1f} s", flush=True)
        trial.end()
    load = instance.load
    totals.update(requests=load.finished, tokens=load.tokens, made=REQUESTS, tied=trial.near_ties)


def print_summary(outcomes, totals, seconds):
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
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    kinds = [kind for kind in KINDS if flags.kind in (None, kind.name)]
    decks = plan(Random(flags.seed), flags.faults, kinds)
    layouts = [e for e in LAYOUTS if decks.get(e.name) and flags.layout in (None, e.name)]
    if not layouts:
        sys.exit("these flags leave no fault to run")
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    outcomes, totals = defaultdict(list), Counter()
    for layout in layouts:
        try:
            run_layout(layout, decks[layout.name], flags, folder, outcomes, totals)
        except Exception as error:
            if not isinstance(error, Broken):
                traceback.print_exc()
            again = f"--seed {flags.seed} --faults {flags.faults} --layout {layout.name}"
            again += f" --kind {flags.kind}" if flags.kind else ""
            sys.exit(
                f"\nFAILED: {error}\nThe logs are in {folder / layout.name}\n"
                f"To repeat it: python -m tests.chaos {again}"
            )
    print_summary(outcomes, totals, time.monotonic() - started)
    if flags.keep:
        print(f"The logs are in {folder}")
    else:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
