import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from executor.cli.table import print_table
from executor.cli.target import add_target, connect, ranged, text
from stepring.timeouts import STEP_TIMEOUT
from stepring.v1 import lora_pb2 as pb

SHOWN_DIGEST = 12
OPERANDS = {"load": ("NAME", "DIR"), "unload": ("NAME",), "list": ()}


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.usage = "%(prog)s (load NAME DIR | unload NAME | list) [options]"
    parser.add_argument("action", choices=OPERANDS, help="what to do")
    parser.add_argument(
        "operands",
        nargs="*",
        type=text,
        default=[],
        metavar="NAME DIR",
        help="the adapter's name, and the folder that peft saved, as the daemon's nodes see it",
    )
    add_target(parser)
    parser.add_argument(
        "--force", action="store_true", help="unload it even in use, which ends those sequences"
    )
    parser.add_argument(
        "--timeout",
        metavar="S",
        type=ranged(float, 0.001, 10**6),
        default=STEP_TIMEOUT,
        help="seconds to wait for a load; it goes on regardless",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_intermixed_args(arguments)
    if len(flags.operands) != len(expected := OPERANDS[flags.action]):
        parser.error(f"{flags.action} takes {' and '.join(expected) or 'only options'}")
    if flags.force and flags.action != "unload":
        parser.error("--force goes only with unload")

    with connect(flags) as client:
        if flags.action == "list":
            _print_list(client.list_loras(), flags.json)
            return 0
        if flags.action == "load":
            name, folder = flags.operands
            result = client.load_lora(name, Path(folder).absolute(), flags.timeout)
        else:
            result = client.unload_lora(flags.operands[0], force=flags.force)
    _print_result(result, flags.json)
    return 0 if result.outcome == pb.LORA_OUTCOME_DONE else 1


def _fields(adapter: pb.LoraAdapter) -> dict[str, object]:
    return {name: getattr(adapter, name) for name in ("name", "rank", "digest", "path")}


def _print_result(result: pb.LoraResult, as_json: bool) -> None:
    outcome = pb.LoraOutcome.Name(result.outcome).removeprefix("LORA_OUTCOME_").lower()
    if as_json:
        adapter = _fields(result.adapter) if result.HasField("adapter") else None
        shown = {"outcome": outcome, "message": result.message, "adapter": adapter}
        print(json.dumps(shown, indent=2))
    elif result.outcome == pb.LORA_OUTCOME_DONE:
        print(result.message)
    else:
        print(f"stepring lora: {outcome.replace('_', ' ')}: {result.message}", file=sys.stderr)


def _print_list(found: pb.LoraList, as_json: bool) -> None:
    if as_json:
        shown = {
            "adapters": list(map(_fields, found.adapters)),
            "lost": [_fields(lost.adapter) | {"cause": lost.cause} for lost in found.lost],
            "max_loras": found.max_loras,
            "max_lora_rank": found.max_lora_rank,
        }
        print(json.dumps(shown, indent=2))
        return
    used = len(found.adapters)
    print(f"{used} of {found.max_loras} slots in use, for ranks up to {found.max_lora_rank}")
    print_table([_fields(each) | {"digest": each.digest[:SHOWN_DIGEST]} for each in found.adapters])
    print_table([{"lost": lost.adapter.name, "cause": lost.cause} for lost in found.lost])
