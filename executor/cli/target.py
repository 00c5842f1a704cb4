"""What the commands that talk to a daemon have in common."""

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from executor.address import Address
from stepring.channel import DEFAULT_ADDRESS

Number = TypeVar("Number", int, float)


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        metavar="ADDR",
        type=_address,
        default=os.environ.get("STEPRING_TARGET") or DEFAULT_ADDRESS,
        help=f"the daemon's host:port or unix:PATH (default STEPRING_TARGET, or {DEFAULT_ADDRESS})",
    )


def ranged(kind: type[Number], low: float, high: float) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in its own errors
    return parse


def _address(text: str) -> str:
    try:
        return str(Address.parse(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
