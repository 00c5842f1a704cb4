"""The address that the daemon listens on."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from executor.errors import Fault, fault_for

MAX_SOCKET_PATH = 107


class InUse(Fault):
    pass


@dataclass(frozen=True)
class Address:
    host: str = ""
    port: int = 0
    path: Path | None = None
    name: str = ""  # that its certificate has in the host's place, as in NAME@host:port

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.startswith("unix:"):
            path = text.removeprefix("unix:").removeprefix("//")
            if not 0 < len(os.fsencode(path)) <= MAX_SOCKET_PATH:
                raise ValueError(f"a Unix socket's path must have 1 to {MAX_SOCKET_PATH} bytes")
            return cls(path=Path(path))
        name, _, place = text.rpartition("@")
        host, _, port = place.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16):
            raise ValueError("must be host:port or unix:PATH")
        return cls(host.strip("[]"), int(port), name=name)

    def __str__(self) -> str:
        if self.path:
            return f"unix:{self.path}"
        place = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        return f"{self.name}@{place}" if self.name else place

    @property
    def is_local(self) -> bool:
        if self.path or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def ensure_free(self, flag: str = "--listen") -> None:
        """gRPC does not say why it cannot bind, and takes over a Unix socket that is in use."""
        try:
            if self.path:
                _try_socket_file(self.path)
            else:
                self._bind().close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InUse(
                    f"{self} is already in use; stop what is there, or choose another {flag}"
                ) from None
            raise fault_for(error)(
                f"cannot listen on {self}: {error.strerror}; choose another {flag}"
            ) from None

    @contextmanager
    def listening(self, flag: str = "--listen") -> Iterator[socket.socket]:
        self.ensure_free(flag)
        with self._bind() as listener:
            try:
                yield listener
            finally:
                if self.path:
                    self.path.unlink(missing_ok=True)

    def _bind(self) -> socket.socket:
        if self.path:
            self.path.unlink(missing_ok=True)
            return socket.create_server(os.fspath(self.path), family=socket.AF_UNIX)
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, self.port), family=family)


def _try_socket_file(path: Path) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if not path.is_socket():
            probe.bind(os.fspath(path))
            path.unlink()
        # A refusal means that a killed daemon left the file behind.
        elif probe.connect_ex(os.fspath(path)) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "in use")
