"""What the gateway's --target and --prefill take: a daemon, a name in DNS, or a file of daemons."""

import argparse
import asyncio
import codecs
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from executor.address import Address
from executor.cli.target import peer_address
from stepring.gateway.fleet import Listing

MAX_FILE_BYTES = 1 << 20
HOST = re.compile(r"[\w.:%-]+", re.ASCII)


@dataclass(frozen=True)
class OneDaemon:
    address: str

    def __str__(self) -> str:
        return self.address

    async def read(self) -> list[str]:
        return [self.address]


@dataclass(frozen=True)
class DnsName:
    name: Address
    has_tls: bool = False

    def __str__(self) -> str:
        return f"dns:{self.name}"

    async def read(self) -> list[str]:
        """Under TLS each address keeps the name, since that is what its certificate has."""
        name, loop = self.name, asyncio.get_running_loop()
        found = await loop.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
        hosts = sorted({str(each[4][0]) for each in found})
        certified = name.host.rstrip(".") if self.has_tls else ""
        return [str(Address(host, name.port, name=certified)) for host in hosts]


@dataclass(frozen=True)
class AddressFile:
    path: Path

    def __str__(self) -> str:
        return f"file:{self.path}"

    async def read(self) -> list[str]:
        return _parse_file(await asyncio.to_thread(self._content))

    def _content(self) -> bytes:
        if self.path.exists() and not self.path.is_file():  # a pipe would never answer
            raise ValueError("it is not a plain file")
        with self.path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)


def listing(text: str, has_tls: bool = False) -> Listing:
    kind, _, rest = text.partition(":")
    if kind not in ("dns", "file") or rest.isdecimal():  # which is a port of a host of that name
        return OneDaemon(peer_address(text))
    if kind == "file":
        if not rest:
            raise argparse.ArgumentTypeError("'file:' must be file:PATH")
        return AddressFile(Path(rest).absolute())
    try:
        name = Address.parse(rest.lstrip("/"))
    except ValueError:
        name = Address()
    if not HOST.fullmatch(name.host):
        raise argparse.ArgumentTypeError(f"{text!r}: must be dns:NAME:PORT")
    return DnsName(name, has_tls)


def _parse_file(content: bytes) -> list[str]:
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_BYTES} bytes")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
    entries = (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)
    return [_parse_line(number, entry) for number, entry in enumerate(entries, 1) if entry]


def _parse_line(number: int, entry: str) -> str:
    try:
        address = Address.parse(entry)
    except ValueError as error:
        raise ValueError(f"line {number}, {entry[:80]!a}: {error}") from None
    if address.path and not (address.path.is_absolute() and entry.isprintable()):
        raise ValueError(f"line {number}, {entry[:80]!a}: a socket needs its full path")
    if not address.path and not HOST.fullmatch(address.name + address.host):
        raise ValueError(f"line {number}, {entry[:80]!a}: must be one host:port or unix:PATH")
    return str(address)
