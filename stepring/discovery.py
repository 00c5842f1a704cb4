"""Finds the daemon that is meant when none is named. It connects to nothing."""

import grp
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import grpc

from stepring.channel import DEFAULT_ADDRESS
from stepring.errors import StepringError

# systemd makes a folder here for each stepring@NAME that runs.
UNITS = Path("/run/stepring")
SOCKET = "stepring.sock"
HOW = f"STEPRING_TARGET, or else {DEFAULT_ADDRESS} or the socket of a stepring@ unit"

_PORT = int(DEFAULT_ADDRESS.rpartition(":")[2])
# As /proc/net spells 127.0.0.1 and "any", in IPv4 and IPv6.
_HOSTS = ("0100007F", "0" * 8, "0" * 16 + "FFFF00000100007F", "0" * 32)
_LISTENING = "0A"


def default_target() -> str:
    return os.environ.get("STEPRING_TARGET", "").strip() or local_daemon()


def local_daemon() -> str:
    """Raises a StepringError if there are several, or if the only one is closed to this user."""
    sockets, closed = [], []
    for folder in sorted(UNITS.glob("*")):
        try:
            if (folder / SOCKET).is_socket():
                sockets.append(folder / SOCKET)
        except PermissionError:
            closed.append(folder)
    targets = [f"unix:{each}" for each in sockets]
    if listeners := set(_users_of_the_default_port()):
        # Anyone can open that port, and must not draw the prompts away from a unit by it.
        trusted = {0, os.geteuid(), *(each.parent.stat().st_uid for each in sockets)}
        if not sockets or listeners <= trusted:
            return DEFAULT_ADDRESS
        targets.append(f"another user's {DEFAULT_ADDRESS}")
    if len(targets) > 1:
        raise StepringError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"this machine has several daemons: {', '.join(targets)}. Choose one with --target "
            "or STEPRING_TARGET",
        )
    if closed and not targets:
        group = _group_of(closed[0])
        raise StepringError(
            grpc.StatusCode.PERMISSION_DENIED,
            f"nothing listens at {DEFAULT_ADDRESS}, and stepring@{closed[0].name} is only for the "
            f"group {group}. Have root run `usermod --append --groups {group} USER`, and log in "
            "again; or name another daemon with --target or STEPRING_TARGET",
        )
    return targets[0] if targets else DEFAULT_ADDRESS


def is_a_units(path: Path | None) -> bool:
    """Whether it lies in a folder that exists only while its unit runs."""
    return path is not None and path.parent.parent == UNITS


def _users_of_the_default_port() -> Iterator[int]:
    addresses = {f"{host}:{_PORT:04X}" for host in _HOSTS}
    for table in "tcp", "tcp6":
        with suppress(FileNotFoundError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, address, _, state, _, _, _, uid, *_ = line.split()
                if address in addresses and state == _LISTENING:
                    yield int(uid)


def _group_of(path: Path) -> str:
    gid = path.stat().st_gid
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
