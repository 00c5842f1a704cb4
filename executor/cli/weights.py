import argparse
import json
from collections.abc import Sequence

from executor.cli.target import add_target, connect, ranged, text
from stepring.timeouts import DRAIN_SECONDS


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("action", choices=["update"], help="what to do")
    parser.add_argument(
        "folder",
        metavar="DIR",
        type=text,
        help="a model's folder under the daemon's --weights-dir: relative to that, or absolute",
    )
    add_target(parser)
    parser.add_argument(
        "--drain-timeout",
        metavar="S",
        type=ranged(float, 0.001, 86400),
        default=DRAIN_SECONDS,
        help="seconds for running requests to finish; after that the old weights serve on",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_args(arguments)
    with connect(flags) as client:
        done = client.update_weights(flags.folder, flags.drain_timeout)
    identity, drain, switch = (
        done.model.weights_fingerprint,
        done.drain_seconds,
        done.switch_seconds,
    )
    if flags.json:
        shown = {"identity": identity, "drain_seconds": drain, "switch_seconds": switch}
        print(json.dumps(shown, indent=2))
    else:
        print(f"serving {identity}, after {drain:.1f} s of draining and {switch:.1f} s of loading")
    return 0
