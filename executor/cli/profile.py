import argparse
import json
import os
import sys
from collections.abc import Sequence

from executor.cli.target import add_target, connect, ranged
from stepring.v1.profile_pb2 import StopProfileResponse


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("action", choices=("start", "stop"), help="stop prints the traces' paths")
    add_target(parser)
    parser.add_argument(
        "--prefix",
        metavar="P",
        type=lambda text: os.fsencode(text).decode(errors="replace"),
        default="",
        help="with start: name the traces P_rankR_TIME, instead of stageS_rankR_TIME",
    )
    parser.add_argument(
        "--max-steps",
        metavar="N",
        type=ranged(int, 1, 2**32 - 1),
        default=0,
        help="with start: stop by itself after about N steps; default 200",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_args(arguments)
    if flags.action == "stop" and (flags.prefix or flags.max_steps):
        parser.error("--prefix and --max-steps go with start")
    with connect(flags) as client:
        if flags.action == "stop":
            return _show(client.stop_profile(), flags.json)
        client.start_profile(flags.prefix, flags.max_steps)
    print("{}" if flags.json else "profiling; `stepring profile stop` writes the traces")
    return 0


def _show(response: StopProfileResponse, as_json: bool) -> int:
    if as_json:
        traces = [
            {"rank": t.rank, "node": t.node, "path": t.path or None, "error": t.error or None}
            for t in response.traces
        ]
        fields = {"traces": traces, "reached_max_steps": response.reached_max_steps}
        print(json.dumps(fields, indent=2))
    else:
        for trace in response.traces:
            if trace.path:
                print(trace.path)
            else:
                _tell(f"no trace of rank {trace.rank} ({trace.error})")
        if len({trace.node for trace in response.traces}) > 1:
            _tell("each trace is on its rank's node")
        if response.reached_max_steps:
            _tell("it had already stopped by itself; raise --max-steps for a longer trace")
    return int(any(trace.error for trace in response.traces))


def _tell(text: str) -> None:
    print(f"stepring profile: {text}", file=sys.stderr)
