import argparse
import json
from collections.abc import Sequence

from executor.cli.table import print_table
from executor.cli.target import add_target, connect, peer_address, ranged
from stepring.v1 import executor_pb2 as pb


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument("action", choices=("add", "remove", "list"))
    parser.add_argument(
        "peer", nargs="?", metavar="PEER", type=peer_address, help="a prefill instance's --listen"
    )
    add_target(parser)
    parser.add_argument(
        "--wait",
        metavar="S",
        type=ranged(float, 0, 10**6),
        help="with add: wait this long for the link, and exit 1 unless it is up",
    )
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    flags = parser.parse_intermixed_args(arguments)
    if (flags.action == "list") == bool(flags.peer):
        parser.error("add and remove take a PEER, and list takes none")

    with connect(flags) as client:
        if flags.action == "add":
            client.link(flags.peer)
            if flags.wait:
                client.wait_linked(flags.peer, flags.wait)
        elif flags.action == "remove":
            client.unlink(flags.peer)
        rows = [
            {
                "peer": link.peer,
                "state": pb.LinkState.Name(link.state).removeprefix("LINK_STATE_").lower(),
                "reason": link.error.message,
            }
            for link in client.links()
        ]
    if flags.json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{len(rows)} link{'s' * (len(rows) != 1)}")
        print_table(rows)
    return 0
