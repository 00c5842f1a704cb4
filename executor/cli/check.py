import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import structlog
import uvloop

from executor.cli.flags import parse_flags, settings_from
from executor.cli.table import print_pairs, print_table
from executor.errors import ConfigError, Fault
from executor.plan import make_seats
from executor.pool import Pool
from executor.settings import Settings
from executor.startup import inspect


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parse_flags(parser, arguments)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    try:
        report = uvloop.run(_report(settings_from(flags)))
    except ConfigError as error:
        report = {"problems": error.problems}
    except Fault as fault:
        if not flags.json:
            raise
        print(json.dumps({"problems": [str(fault)]}, indent=2))
        return fault.exit_code

    if flags.json:
        print(json.dumps(report, indent=2))
        return ConfigError.exit_code if report["problems"] else 0
    for note in report.pop("notes", ()):
        print(f"note: {note}")
    if problems := report.pop("problems"):
        raise ConfigError(*problems)
    ranks = report.pop("ranks")
    print_pairs({key.replace("_", " "): value for key, value in report.items()})
    print_table(ranks)
    return 0


async def _report(settings: Settings) -> dict[str, Any]:
    """Only a worker may import torch, so a short-lived one is asked. It loads nothing."""
    seats = make_seats(settings)
    pool = Pool(seats[:1], on_loss=lambda _: None)
    async with pool.running():
        model, findings = await inspect(settings, pool, progress=lambda _: None)
    spec, problems, notes = findings.spec, list(findings.problems), list(findings.notes)
    try:
        settings.address.ensure_free()
    except ConfigError as error:
        problems += error.problems
    except Fault as in_use:
        # No problem: it may be the very daemon that these settings are to replace.
        notes.append(str(in_use))
    return {
        "model": settings.model,
        "architecture": model.architecture,
        "max_model_len": model.max_model_len,
        "backend": spec.backend,
        "device": spec.device,
        "dtype": spec.dtype,
        "listen": settings.listen,
        "ranks": [asdict(seat) | {"dp_group": 0} for seat in seats],
        "notes": notes,
        "problems": problems,
    }
