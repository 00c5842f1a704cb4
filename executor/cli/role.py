import argparse
from collections.abc import Sequence

from executor.cli.target import add_target, connect
from stepring.v1 import executor_pb2 as pb


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    parser.add_argument(
        "role",
        nargs="?",
        choices=("standard", "prefill", "decode"),
        help="by default, only show it",
    )
    add_target(parser)
    flags = parser.parse_args(arguments)
    with connect(flags) as client:
        if flags.role:
            client.set_role(pb.Role.Value(f"ROLE_{flags.role.upper()}"))
        print(pb.Role.Name(client.info().role).removeprefix("ROLE_").lower())
    return 0
