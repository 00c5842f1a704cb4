import argparse
import io
import json
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from datetime import datetime, timedelta
from typing import Any, NoReturn

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from executor.cli.table import print_pairs, print_table
from executor.cli.target import add_target, connect, ranged
from stepring import Client, StepringError

Fields = dict[str, Any]

HOME_AND_CLEAR = "\x1b[H\x1b[J"
# What `--watch` shows in the place of each count: its name, and the format of its rise per second.
RATES = {
    "steps": ("steps/s", "{:.1f}"),
    "computed_tokens": ("computed/s", "{:.0f}"),
    "sampled_tokens": ("sampled/s", "{:.0f}"),
    "drafted_tokens": ("drafted/s", "{:.0f}"),
    "accepted_tokens": ("accepted/s", "{:.0f}"),
    "busy_seconds": ("busy", "{:.0%}"),
}
DRAFT_COLUMNS = ("drafted_tokens", "accepted_tokens", "drafted/s", "accepted/s")


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    add_target(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--watch",
        metavar="S",
        nargs="?",
        const=1.0,
        type=ranged(float, 0.05, 3600),
        help="show it again every S seconds (default 1), with rates; with --json, a line each time",
    )
    flags = parser.parse_args(arguments)
    with connect(flags) as client:
        if flags.watch:
            _watch(client, flags.watch, flags.json)
        status = as_dict(client.status())
    if flags.json:
        print(json.dumps(status, indent=2))
    else:
        _print(status, with_stacks=True)
    return 0


def _watch(client: Client, seconds: float, as_json: bool) -> NoReturn:
    """Outlasts the daemon, so that its restart can be watched too."""
    before = None
    while True:
        with redirect_stdout(io.StringIO()) as frame:
            try:
                status = as_dict(client.status())
            except StepringError as error:
                before, gone = None, {"state": "unreachable", "detail": str(error)}
                print(json.dumps(gone) if as_json else f"state  unreachable: {error}")
            else:
                if as_json:
                    print(json.dumps(status))
                else:
                    _print(with_rates(status, before), with_stacks=False)
                before = status
        print(frame.getvalue() if as_json else _framed(frame.getvalue()), end="", flush=True)
        time.sleep(seconds)


def _framed(text: str) -> str:
    if not sys.stdout.isatty():
        return f"{text}\n"
    # Text that scrolled would push the state off the top.
    width, height = shutil.get_terminal_size()
    lines = [line[:width] for line in text.splitlines()]
    if len(lines) >= height:
        lines[height - 2 :] = [f"and {len(lines) - height + 2} more lines"]
    return HOME_AND_CLEAR + "\n".join(lines) + "\n"


def with_rates(now: Fields, before: Fields | None) -> Fields:
    """Without an earlier status of the same daemon, the rates are "-"."""
    if not (before and before["pid"] == now["pid"]):
        before = now
    seconds = now["uptime_seconds"] - before["uptime_seconds"]

    def rates(row: Fields, old: Fields | None) -> Fields:
        shown = {}
        for key, value in row.items():
            if key in RATES:
                name, form = RATES[key]
                shown[name] = form.format((value - old[key]) / seconds) if old else "-"
            else:
                shown[key] = value
        return shown

    tables = {}
    for table, key in (("groups", "dp_group"), ("workers", "rank")):
        earlier = {row[key]: row for row in before[table] if seconds > 0}
        tables[table] = [rates(row, earlier.get(row[key])) for row in now[table]]
    return now | tables


def _print(status: Fields, with_stacks: bool) -> None:
    pairs = {
        "state": ": ".join(filter(None, (status["state"], status["detail"]))),
        "daemon": f"stepring {status['version']}, pid {status['pid']}",
        "uptime": str(timedelta(seconds=int(status["uptime_seconds"]))),
    }
    pairs |= _describe(status["info"]) if status["info"] else {}
    if (pulls := status["kv_transfer"]) and (status["links"] or any(pulls.values())):
        mebibytes = pulls["bytes"] / 2**20
        pairs["pulls"] = "{pulls_ok} ok, {pulls_failed} failed, {:.1f} MiB".format(
            mebibytes, **pulls
        )
    if (weights := status["weights"]) and (weights["path"] or weights["stage"]):
        stage = weights["stage"] and f"an update is {weights['stage']}"
        pairs["weights"] = "; ".join(filter(None, (weights["path"], stage)))
    changes = [(node["node"], node["model_change"]) for node in status["nodes"]]
    warnings = [f"node {n} cannot load the model again: {why}" for n, why in changes if why]
    warnings += dict.fromkeys(each["not_kept"] for each in status["workers"] if each["not_kept"])
    looping = (group["dp_group"] for group in status["groups"] if group["crash_loop"])
    warnings += (f"DP group {number} is in a crash loop" for number in looping)
    if warnings:
        pairs["warning"] = "; ".join(warnings)
    print_pairs(pairs)
    print_table(
        [
            link | {"error": link["error"]["message"] if link["error"] else ""}
            for link in status["links"]
        ]
    )
    hidden = () if (status["info"] or {}).get("speculation") else DRAFT_COLUMNS
    print_table(
        [
            _without(group, "crash_loop", "reclaimed_tokens", *hidden)
            | {"epoch": group["epoch"]["number"], "scheduler": group["scheduler"] or "-"}
            for group in status["groups"]
        ]
    )
    if len(status["nodes"]) > 1:
        print_table([_without(node, "model_change") for node in status["nodes"]])
    print_table([_without(worker, "not_kept") for worker in status["workers"]])
    for incident in status["incidents"]:
        _print_incident(incident, with_stacks and incident is status["incidents"][-1])


def _without(row: Fields, *keys: str) -> Fields:
    return {name: value for name, value in row.items() if name not in keys}


def _describe(info: Fields) -> dict[str, str]:
    pairs = {
        "model": "{name} ({architecture}, up to {max_model_len} tokens)".format(**info["model"]),
        "backend": f"{info['backend']} on {info['device']}, {info['model']['dtype']}"
        + (", with overlap" if info.get("overlap") else ""),
        "identity": info["model"]["weights_fingerprint"],
    }
    if info["role"] != "standard":
        pairs["role"] = info["role"]
    sizes = {"dp": info["dp_groups"]} | (info["parallel"] or {})
    if layout := ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1):
        pairs["layout"] = layout
    if speculation := info.get("speculation"):
        pairs["speculation"] = "{method}, up to {draft_tokens} draft tokens".format(**speculation)
    if info["adapters"]:
        pairs["adapters"] = ", ".join(adapter["name"] for adapter in info["adapters"])
    kv = "{device_blocks} blocks of {block_size} tokens, {host_blocks} for swap"
    if info["kv"]["states"]:
        kv += ", states for {states} sequences"
    return pairs | {"kv": kv.format(**info["kv"])}


def _print_incident(incident: Fields, with_stacks: bool) -> None:
    when, seconds = datetime.fromtimestamp(incident["time"]), incident["recovery_seconds"]
    outcome = "not yet recovered" if seconds is None else f"recovered in {seconds:.1f} s"
    print(f"\nfault at {when:%F %T}, {outcome}: {incident['cause']}")
    if incident["kv_lost"]:
        print(f"  the KV was not kept: {incident['kv_lost']}")
    for report in incident["ranks"]:
        print("  rank {rank} is {activity}, and {last_step}".format(**report))
        if with_stacks:
            print(textwrap.indent(report["stack"].rstrip(), "    "))


def as_dict(message: Message) -> Fields:
    """Unlike protobuf's own JSON, this has counts as numbers and enums as plain words."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else _as_plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def _as_plain(field: Any, value: Any) -> object:
    if isinstance(value, Message):
        return as_dict(value)
    if isinstance(value, Mapping):
        entry = field.message_type.fields_by_name["value"]
        return {str(key): _as_plain(entry, value[key]) for key in sorted(value)}
    if isinstance(value, bytes):
        return value.hex()
    if not isinstance(value, int | float | str):
        return [_as_plain(field, each) for each in value]
    if enum := field.enum_type:
        known = enum.values_by_number.get(value)
        prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
        return known.name.removeprefix(prefix).lower() if known else str(value)
    # An id, and too wide for most JSON readers' numbers.
    return f"{value:016x}" if field.type == FieldDescriptor.TYPE_FIXED64 else value
