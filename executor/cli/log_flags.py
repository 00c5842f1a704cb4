"""The log's flags, for a command that has no settings. It takes the same variables as `serve`."""

import argparse
import os
from collections.abc import Sequence
from functools import partial

from executor.logs import LEVELS


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    for name, choices, default, told in (
        ("level", LEVELS, "info", "info"),
        ("format", ("text", "json"), None, "text on a terminal and otherwise json"),
    ):
        variable = f"STEPRING_LOG_{name.upper()}"
        parser.add_argument(
            f"--log-{name}",
            metavar=name.upper(),
            type=partial(_one_of, choices, variable),
            default=os.environ.get(variable) or default,
            help=f"{', '.join(choices)} (default {variable}, or {told})",
        )


def _one_of(choices: Sequence[str], variable: str, given: str) -> str:
    """argparse would not hold a default, which the variable sets, to its own `choices`."""
    if (value := given.strip().lower()) not in choices:
        why = f"it and {variable} take one of {', '.join(choices)}, not {given!r}"
        raise argparse.ArgumentTypeError(why)
    return value
