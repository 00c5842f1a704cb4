"""What the commands that talk to a daemon have in common."""

import argparse
import os
from collections.abc import Callable
from typing import TypeVar

from executor.address import Address
from stepring import Client, Tls, discovery
from stepring.channel import DEFAULT_ADDRESS

Number = TypeVar("Number", int, float)


class _Unnamed(str):
    """argparse converts a default only if the flag is absent, so only then is a daemon sought."""


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        metavar="ADDR",
        type=lambda text: discovery.local_daemon() if isinstance(text, _Unnamed) else address(text),
        default=os.environ.get("STEPRING_TARGET") or _Unnamed(DEFAULT_ADDRESS),
        help=f"the daemon's host:port or unix:PATH (default {discovery.HOW})",
    )
    add_tls(parser)


def add_tls(parser: argparse.ArgumentParser) -> None:
    for name, what in (
        ("cert", "this client's PEM certificate, for mutual TLS"),
        ("key", "the PEM key of --tls-cert"),
        ("ca", "the PEM certificate of the CA that signed the daemon's"),
    ):
        variable = f"STEPRING_TLS_{name.upper()}"
        parser.add_argument(
            f"--tls-{name}",
            metavar="FILE",
            default=os.environ.get(variable),
            help=f"{what} (default {variable})",
        )


def tls_of(flags: argparse.Namespace) -> Tls | None:
    return Tls.from_paths(flags.tls_cert, flags.tls_key, flags.tls_ca)


def connect(flags: argparse.Namespace) -> Client:
    return Client(flags.target, tls_of(flags))


def ranged(kind: type[Number], low: float, high: float) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in its own errors
    return parse


def text(argument: str) -> str:
    try:
        return os.fsencode(argument).decode()  # also in a locale that is not UTF-8
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{argument!r} is not valid UTF-8") from None


def address(text: str) -> str:
    try:
        return str(Address.parse(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def peer_address(text: str) -> str:
    """One that a daemon will dial, from a working directory of its own."""
    path = Address.parse(address(text)).path
    return address(f"unix:{path.absolute()}" if path else text)
