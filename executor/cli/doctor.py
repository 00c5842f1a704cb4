"""Examines this machine, for the settings of `serve` if any are given."""

import argparse
import json
import textwrap
from collections.abc import Sequence
from pathlib import Path

from executor.cli.flags import parse_flags, sources_from
from executor.cli.table import WIDTH
from executor.config.settings import Settings
from executor.config.sources import Sources
from executor.config.topology import make_topology
from executor.doctor import devices, limits, ports, report, versions
from executor.doctor.finding import Finding
from executor.errors import ConfigError, Fault


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument(
        "--report",
        metavar="FILE",
        nargs="?",
        const="stepring-report.json",
        help="also write a file for a bug report, with no secret or prompt (stepring-report.json)",
    )
    flags = parse_flags(parser, arguments)
    settings, sources = sources_from(flags, needs_model=False)
    findings = _examine(settings, sources)
    for each in findings:
        start = f"{each.verdict:<9}{each.topic:<15}"
        wrapper = textwrap.TextWrapper(
            WIDTH, start, " " * len(start), break_long_words=False, break_on_hyphens=False
        )
        print(wrapper.fill(each.text))
    if flags.report is not None:
        content = json.dumps(report.make(settings, findings), indent=2)
        try:
            Path(flags.report).write_text(content + "\n")
        except OSError as error:
            raise Fault(f"cannot write {flags.report}: {error.strerror}") from None
        print(f"\nwrote {flags.report}")
    return int(any(each.verdict == "problem" for each in findings))


def _examine(settings: Settings, sources: Sources) -> list[Finding]:
    device_ids, ranks = [0], 1
    try:
        topology = make_topology(settings.layout, None)
        device_ids = [each.device_id for each in topology.on_node(settings.node_rank)] or [0]
        ranks = len(topology.rank_infos)
    except ConfigError as error:
        sources.problems += map(sources.explain, error.problems)
    device, of_devices = devices.examine(settings, device_ids)
    problems = filter(None, [*sources.problems, sources.stranger])
    findings = [
        *versions.examine(),
        *of_devices,
        *limits.examine(device, len(device_ids)),
        *limits.shared_memory(device, ranks),
        *limits.folders(),
        *ports.examine(settings, len(device_ids)),
        *(Finding("settings", "warning", note) for note in sources.notes),
        *(Finding("settings", "problem", problem) for problem in problems),
    ]
    # The settings may have a problem that trying them has shown too.
    return list({each.text: each for each in findings}.values())
