"""Prints the plan as far as it can be known, with every problem. It may run on any machine."""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import structlog
import uvloop

from executor.address import InUse
from executor.cli.flags import parse_flags, sources_from
from executor.cli.table import print_pairs, print_table, print_wrapped
from executor.config.settings import Settings
from executor.config.sources import LAYOUT, Sources
from executor.config.topology import Topology, make_topology
from executor.errors import ConfigError, Fault
from executor.layerwise.compatibility import describe_split
from executor.model.config import Model
from executor.plan import make_spec
from executor.preflight import read_model
from executor.process.forkserver import ForkServer, fork_server
from stepring import StepringError
from stepring._shared.transient import is_transient
from stepring.discovery import is_a_units
from stepring.v1.worker_pb2 import Spec

TLS = {"tls_cert", "tls_key", "tls_ca"}
SUMMARY = ("model", "architecture", "max_model_len", "backend", "device", "dtype", "listen")


@dataclass
class Inspection:
    """Each step adds what it learns, and is left out if it lacks what it needs."""

    settings: Settings
    sources: Sources
    elsewhere: bool = False  # this machine is not the node that would serve
    model: Model | None = None
    topology: Topology | None = None
    spec: Spec | None = None
    fault: Fault | None = None
    _forks: ForkServer = field(init=False)

    async def run(self) -> None:
        self._try_address()
        self._try_tls()
        async with fork_server(self.settings.load_timeout) as self._forks:
            for step in self._read_model, self._lay_out, self._ask_worker:
                try:
                    await step()
                except ConfigError as error:
                    self.sources.problems += map(self.sources.explain, error.problems)
                except Fault as fault:
                    self.fault = fault

    def _try_address(self) -> None:
        sources, address = self.sources, self.settings.address
        if sources.stranger:
            self.elsewhere = True
            sources.notes.append(f"this is the master's view. `serve` {sources.stranger}")
        elif "listen" not in sources.spoiled:
            try:
                address.ensure_free()
            except InUse as in_use:
                # No problem: it may be the very daemon that these settings are to replace.
                sources.notes.append(str(in_use))
            except Fault as error:
                self.elsewhere = self.settings.nodes > 1 and not address.is_local
                if self.elsewhere:
                    sources.notes.append(f"if this machine is to be the node itself: {error}")
                elif is_a_units(address.path):
                    sources.notes.append(f"only its systemd unit can listen on {address}")
                elif isinstance(error, ConfigError):
                    sources.problems += map(sources.explain, error.problems)
                else:
                    self.fault = error

    def _try_tls(self) -> None:
        # A set that lacks a file is among the problems already.
        if all(getattr(self.settings, key) for key in TLS) and (tls := self.settings.tls):
            try:
                tls.server_credentials()
            except StepringError as error:
                if is_transient(error):
                    self.fault = Fault(str(error))
                    return
                entries = [self.sources.entries[key] for key in sorted(TLS)]
                named = [each.origin for each in entries if str(each.value) in str(error)]
                self.sources.problems.append(
                    f"{error} ({'; '.join(named)})" if named else str(error)
                )

    async def _read_model(self) -> None:
        if "model" in self.sources.spoiled:
            return
        name, entry = self.settings.model, self.sources.entries["model"]
        if (self.elsewhere or entry.translated) and _is_absent_folder(name):
            self.sources.notes.append(
                f"{name} ({entry.origin}) is not on this machine, and `serve` needs it. The "
                "model's limits, its experts, the device and the backend were not checked"
            )
        else:
            self.model = await read_model(self.settings, self._forks)
            self.sources.notes += self.model.notes
            if _lacks_weights(name, self.model):
                self.sources.notes.append(
                    f"{name} has no .safetensors weights, which `serve` needs"
                )

    async def _lay_out(self) -> None:
        if self.sources.spoiled & {*LAYOUT, "rank_table"}:
            return
        layout = self.settings.layout
        if self.model:
            self.topology = make_topology(layout, self.model.shape)
        else:
            etp = layout.etp or self.sources.etp_if_experts
            self.topology = make_topology(replace(layout, etp=etp), None)

    async def _ask_worker(self) -> None:
        settings, sources = self.settings, self.sources
        if not (self.model and self.topology and settings.node_rank < settings.nodes):
            return
        if self.elsewhere:
            sources.notes.append("the device and the backend can be checked only on a node")
        elif not sources.spoiled & {"backend", "backend_options", "device", "dtype"}:
            spec = make_spec(settings, self.model, self.topology)
            findings = await self._forks.examine(spec, preload=False, fully=True)
            self.spec = findings.spec
            sources.notes += findings.notes
            sources.problems += map(sources.explain, findings.problems)
            if findings.faults:
                raise Fault("\n".join(findings.faults))

    def report(self) -> dict[str, Any]:
        """What is not known is None, or empty."""
        settings, sources, model, topology = self.settings, self.sources, self.model, self.topology
        chosen = self.spec or settings
        return {
            "model": settings.model or None,
            "architecture": model and model.architecture,
            "max_model_len": model.max_model_len if model else settings.max_model_len,
            "backend": chosen.backend or None,
            "device": chosen.device or None,
            "dtype": chosen.dtype or None,
            "listen": None if "listen" in sources.spoiled else settings.listen,
            "nodes": topology and topology.nodes,
            "node_rank": None if sources.stranger or not topology else settings.node_rank,
            "sizes": topology.sizes if topology else {},
            "lockstep": topology and topology.lockstep,
            "layerwise": describe_split(settings, model),
            "lora_modules": settings.lora_modules,
            "ranks": [
                asdict(rank_info)
                | ({"host": sources.hosts.get(rank_info.node)} if sources.hosts else {})
                for rank_info in (topology.rank_infos if topology else ())
            ],
            "groups": topology.groups if topology else {},
            "settings": {
                key: {"value": getattr(settings, key), "from": sources.entries[key].origin}
                for key in Settings.model_fields
                if key in settings.model_fields_set and key not in sources.spoiled
            },
            "files": [
                {
                    "path": str(file.path),
                    "kind": file.kind,
                    "used": file.used,
                    "unused": file.unused,
                    "overridden": file.overridden,
                }
                for file in sources.files
            ],
            "notes": sources.notes,
            "problems": [*sources.problems, *([str(self.fault)] if self.fault else [])],
        }


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parse_flags(parser, arguments)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    inspection = Inspection(*sources_from(flags))
    uvloop.run(inspection.run())
    report = inspection.report()
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    if inspection.sources.problems:
        return ConfigError.exit_code
    return inspection.fault.exit_code if inspection.fault else 0


def _lacks_weights(name: str, model: Model) -> bool:
    """A hub model's are downloaded only by `serve`."""
    return Path(name).expanduser().is_dir() and not any(model.folder.glob("*.safetensors"))


def _is_absent_folder(model: str) -> bool:
    try:
        return model.startswith(("/", ".", "~")) and not Path(model).expanduser().exists()
    except (OSError, RuntimeError):
        return False  # reading the model will say why


def _print_report(report: dict[str, Any]) -> None:
    """The files come first, so that the plan and the problems end up on the screen."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    for file in report["files"]:
        _print_file(file)
    if report["files"] and report["settings"]:
        values = report["settings"].items()
        print_pairs({key: f"{_plain(each['value'])}  ({each['from']})" for key, each in values})
        print()
    if report["ranks"]:
        _print_plan(report)
    for note in report["notes"]:
        print(f"\nnote: {note}")
    sys.stdout.flush()
    for problem in report["problems"]:
        print(f"stepring check: {problem}", file=sys.stderr)


def _print_file(file: dict[str, Any]) -> None:
    print(f"{file['path']}: {file['kind']}")
    ignored = [key for key in file["unused"] if key not in file["overridden"]]
    for heading, keys in ("used", file["used"]), ("not used", ignored):
        if keys:
            print(f"  {heading}")
        parts = sorted((key.rpartition(".") for key in keys), key=lambda part: part[0])
        for parent, members in groupby(parts, key=lambda part: part[0]):
            print_wrapped([*([f"{parent}:"] if parent else []), *(x[2] for x in members)], indent=4)
    for key, by in file["overridden"].items():
        print(f"  {key.rpartition('.')[2]} gives way to {by}")
    print()


def _print_plan(report: dict[str, Any]) -> None:
    pairs = {key.replace("_", " "): report[key] for key in SUMMARY if report[key]}
    if report["nodes"] > 1:
        here = "" if report["node_rank"] is None else f"; this is node {report['node_rank']}"
        pairs["nodes"] = f"{report['nodes']}{here}"
    pairs["sizes"] = ", ".join(f"{name} {size}" for name, size in report["sizes"].items())
    if report["lora_modules"]:
        pairs["adapters"] = ", ".join(report["lora_modules"])
    if report["lockstep"]:
        pairs["lockstep"] = "experts span the DP groups, so all of them enter every forward pass"
    if split := report["layerwise"]:
        pairs |= {key.replace("_", " "): value for key, value in split.items() if value}
    print_pairs(pairs)
    print_table([{k: "?" if v is None else v for k, v in r.items()} for r in report["ranks"]])
    if shown := [kind for kind in report["groups"] if report["sizes"][kind] > 1]:
        print()
    for kind in shown:
        groups = ["{" + _plain(group) + "}" for group in report["groups"][kind]]
        print_wrapped([f"{kind + ' groups':<11}", *groups])


def _plain(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
