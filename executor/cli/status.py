import argparse
import json
import textwrap
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from executor.cli.table import print_pairs, print_table
from executor.cli.target import add_target, connect


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    add_target(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_args(arguments)
    with connect(flags) as client:
        status = _as_dict(client.status())
    if flags.json:
        print(json.dumps(status, indent=2))
        return 0

    pairs = {
        "state": ": ".join(filter(None, (status["state"], status["detail"]))),
        "daemon": f"stepring {status['version']}, pid {status['pid']}",
        "uptime": timedelta(seconds=int(status["uptime_seconds"])),
    }
    if info := status["info"]:
        pairs["model"] = "{name} ({architecture}, up to {max_model_len} tokens)".format(
            **info["model"]
        )
        pairs["backend"] = f"{info['backend']} on {info['device']}, {info['model']['dtype']}"
        sizes = {"dp": info["dp_groups"]} | (info["parallel"] or {})
        if layout := ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1):
            pairs["layout"] = layout
        pairs["kv"] = (
            "{device_blocks} blocks of {block_size} tokens, {host_blocks} for swap".format(
                **info["kv"]
            )
        )
    print_pairs(pairs)
    print_table(
        [
            group | {"epoch": group["epoch"]["number"], "scheduler": group["scheduler"] or "-"}
            for group in status["groups"]
        ]
    )
    if len(status["nodes"]) > 1:
        print_table(status["nodes"])
    print_table(status["workers"])
    for incident in status["incidents"]:
        _print_incident(incident, with_stacks=incident is status["incidents"][-1])
    return 0


def _print_incident(incident: dict[str, Any], with_stacks: bool) -> None:
    when, seconds = datetime.fromtimestamp(incident["time"]), incident["recovery_seconds"]
    outcome = "not yet mended" if seconds is None else f"mended in {seconds:.1f} s"
    print(f"\nfault at {when:%F %T}, {outcome}: {incident['cause']}")
    for report in incident["ranks"]:
        print("  rank {rank} is {activity}, and {last_step}".format(**report))
        if with_stacks:
            print(textwrap.indent(report["stack"].rstrip(), "    "))


def _as_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this has counts as numbers and states as plain words."""
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else _as_plain(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def _as_plain(field: Any, value: Any) -> object:
    if isinstance(value, Message):
        return _as_dict(value)
    if not isinstance(value, int | float | str):
        return [_as_plain(field, each) for each in value]
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name.rpartition("STATE_")[2].lower() if known else str(value)
    # An id, and too wide for most JSON readers' numbers.
    return f"{value:016x}" if field.type == FieldDescriptor.TYPE_FIXED64 else value
