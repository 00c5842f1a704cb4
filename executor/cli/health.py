import argparse
from collections.abc import Sequence
from contextlib import suppress

from executor.cli.target import add_target, connect, ranged
from stepring import StepringError
from stepring.v1.executor_pb2 import State

TIMEOUT = 2.0


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    add_target(parser)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--live", action="store_true", help="ask if it is alive, ready or not")
    depth.add_argument("--any-group", action="store_true", help="ask if some DP group takes steps")
    depth.add_argument("--deep", action="store_true", help="also run a forward pass on every rank")
    parser.add_argument(
        "--wait", metavar="S", type=ranged(float, 0, 10**6), help="keep asking for S seconds"
    )
    flags = parser.parse_args(arguments)
    service, word = ("liveness", "live") if flags.live else ("readiness", "ready")
    if flags.any_group:
        service, word = "any-group", "serving"

    with connect(flags) as client:
        if flags.wait:
            with suppress(StepringError):
                client.wait_healthy(flags.wait, service)
        if client.is_healthy(service, TIMEOUT):
            if flags.deep:
                client.probe()
            print(word)
            return 0
        status = client.status(TIMEOUT)
    print(f"not {word}: {State.Name(status.state).removeprefix('STATE_').lower()}: {status.detail}")
    return 1
