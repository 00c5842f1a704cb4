"""Runs the loads on one system. What fails is noted, and does not end the race."""

import sys
from collections.abc import Sequence

import uvloop

from benchmarks.device.compare import Rounds
from benchmarks.device.loads import Load, Round, run_round
from benchmarks.device.systems import Setup, System


def measure(
    system: System, setup: Setup, loads: Sequence[Load], vocab_size: int, rounds: int
) -> tuple[Rounds, str | None]:
    """The rounds of the loads that it finished, and what went wrong, if anything did."""

    async def run(address: str, load: Load) -> list[Round]:
        async with system.connect(address) as request:
            turns = (load.prompts(vocab_size, turn) for turn in range(1 + rounds))
            _warm_up, *timed = [await run_round(request, load, prompts) for prompts in turns]
            return timed

    found: Rounds = {}
    errors = []
    try:
        with system.serve(setup) as address:
            for load in loads:
                try:
                    found[load] = uvloop.run(run(address, load))
                except Exception as error:
                    errors.append(f"{load.name}: {_cause(error)}; see {setup.logs}")
    except Exception as error:
        errors.append(_cause(error))
    for each in errors:
        print(each, file=sys.stderr)
    return found, "\n".join(errors) or None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
