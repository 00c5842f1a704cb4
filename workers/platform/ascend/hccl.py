"""HCCL's settings. It reads them at the first collective, after the weights have loaded."""

import os
import re
from collections.abc import Iterator

import psutil

# The lowest and highest value, and the unit.
_RANGES = {
    "HCCL_CONNECT_TIMEOUT": (120, 7200, "seconds"),
    "HCCL_EXEC_TIMEOUT": (0, 2**31 - 1, "seconds"),
    "HCCL_BUFFSIZE": (1, 2**31 - 1, "megabytes"),
}


def set_defaults() -> None:
    # The first rank to load its weights waits this long for the last. HCCL's own limit is 120 s.
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "1800")


def use_address(own: str) -> None:
    """HCCL would take the first interface by name, which the other nodes may not reach."""
    # An address would override the user's choice of interface.
    if not os.environ.get("HCCL_IF_IP") and not os.environ.get("HCCL_SOCKET_IFNAME"):
        os.environ["HCCL_IF_IP"] = own


def problems() -> Iterator[str]:
    for name, (low, high, unit) in _RANGES.items():
        text = os.environ.get(name)
        if text and not (re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) and low <= float(text) <= high):
            yield f"HCCL refuses {name}={text}. Give {low} to {high} {unit}, or unset it."

    interfaces = psutil.net_if_addrs()
    # An address takes precedence over interface names.
    if address := os.environ.get("HCCL_IF_IP"):
        own = {entry.address.partition("%")[0] for each in interfaces.values() for entry in each}
        if address.partition("%")[0] not in own:
            yield f"HCCL_IF_IP={address} is not an address of this machine. Correct or unset it."
    elif (rule := os.environ.get("HCCL_SOCKET_IFNAME")) and not any(
        _selects(rule, name) for name in interfaces
    ):
        yield (
            f"HCCL_SOCKET_IFNAME={rule} selects none of this machine's interfaces "
            f"({', '.join(sorted(interfaces))}). Correct or unset it."
        )


def _selects(rule: str, interface: str) -> bool:
    """A rule lists prefixes, or whole names after `=`. A leading `^` turns it around."""
    listed = rule.removeprefix("^")
    names = tuple(listed.removeprefix("=").split(","))
    matches = interface in names if listed.startswith("=") else interface.startswith(names)
    return matches != rule.startswith("^")
