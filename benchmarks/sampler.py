"""The time of a draw on the CPU: against vLLM's sampler, and at ten times the context.

Both samplers run in one process of vLLM's environment, so they have the same torch and allocator.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from ctypes.util import find_library

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import ROOT, VLLM_ENVIRONMENT, VLLM_PYTHON

ROUNDS, TIMEOUT = 5, 900
SAME = 1.1  # leaves room for a timer's noise


def figures() -> Iterator[Figure]:
    # vLLM's own builds preload this allocator, which suits its large temporaries.
    allocator = find_library("tcmalloc_minimal") or ""
    environment = {"LD_PRELOAD": allocator, "VLLM_LOGGING_LEVEL": "ERROR"}
    output = subprocess.run(
        [VLLM_PYTHON, "-m", "benchmarks.sampler_race", str(rounds(ROUNDS))],
        cwd=ROOT,
        env=os.environ | VLLM_ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        check=True,
        timeout=TIMEOUT,
    ).stdout
    for case, rows, times in json.loads(output.splitlines()[-1]):
        name, ours = f"{case}, batch {rows}", ("stepring", times["stepring"])
        peer, least = ("vLLM", times["vLLM"]), 1 if case == "greedy" else 2
        yield ratio(f"sampler's speed against vLLM's: {name}", peer, ours, "ms", at_least=least)
        if long := times.get("long"):
            measure = f"sampler's time at 10x the context: {name}"
            yield ratio(measure, ("at 10x", long), ours, "ms", at_most=SAME)
