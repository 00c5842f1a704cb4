"""What a rank's next worker will find: named descriptors, of which the node's daemon holds copies.

A name's first part says what it goes with. The daemon can discard all of `kv/`, or that and all of
`weights/`. Any other name stays until a worker drops it, or the daemon ends.
"""

import mmap
import os
import socket
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stepring._shared import descriptors

SEND_TIMEOUT = 60.0

_changing = threading.Lock()


class Segment(NamedTuple):
    memory: mmap.mmap
    found: bool  # if not, it is new and all zeros


class Store:
    """For any thread. A change outlives the worker from the moment that its call returns."""

    def __init__(self, daemon: socket.socket | None = None) -> None:
        """Without a daemon, it lasts as long as this object."""
        self._daemon = daemon
        self._fds = descriptors.Table()
        if daemon:
            daemon.setblocking(False)
            self._fds.receive(daemon)  # sent before this process began
            daemon.settimeout(SEND_TIMEOUT)

    def segment(self, name: str, size: int) -> Segment:
        """Host memory that takes room only where it has been written. Another size starts anew."""
        size = max(size, 1)
        found = name in self._fds and os.fstat(self._fds[name]).st_size == size
        if not found:
            self.change({name: new_memfd(name, size)})
        return Segment(mmap.mmap(self._fds[name], size), found)

    def write(self, name: str, data: bytes) -> None:
        """All or nothing, also if the worker is killed meanwhile."""
        self.change({name: memfd_with(name, data)})

    def read(self, name: str) -> bytes | None:
        if (fd := self.fd(name)) is None:
            return None
        with open(fd, "rb", closefd=False) as file:
            file.seek(0)
            return file.read()

    def fd(self, name: str) -> int | None:
        """It stays the store's."""
        return self._fds.get(name)

    def names(self, prefix: str = "") -> list[str]:
        with _changing:
            return [name for name in self._fds if name.startswith(prefix)]

    def drop(self, *names: str) -> None:
        """The memory is freed once this worker no longer maps it either."""
        self.change({}, names)

    def change(self, put: Mapping[str, int], drop: Iterable[str] = ()) -> None:
        """Drops and then puts, in one step. The descriptors become the store's."""
        drop = list(drop)
        with _changing:
            if self._daemon:
                descriptors.send(self._daemon, put, drop)
            self._fds.change(put, drop)


def new_memfd(name: str, size: int) -> int:
    fd = os.memfd_create(f"stepring-{name}"[:200])
    os.ftruncate(fd, size)
    return fd


def memfd_with(name: str, data: bytes) -> int:
    fd = new_memfd(name, 0)
    with open(fd, "wb", closefd=False) as file:
        file.write(data)
    return fd
