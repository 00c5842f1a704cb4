"""The memory that outlives a rank's workers. See workers/store.py.

The daemon only holds descriptors, so the kernel frees all of it with the daemon and its workers.
"""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from stepring._shared.descriptors import Table
from stepring._shared.kept_names import KV, NOT_KEPT, WEIGHTS, holders_of

MAX_REASON_BYTES = 1024


class KeptDescriptors:
    def __init__(self) -> None:
        self._fds = Table()

    @property
    def not_kept(self) -> str:
        fd = self._fds.get(NOT_KEPT)
        return "" if fd is None else os.pread(fd, MAX_REASON_BYTES, 0).decode(errors="replace")

    def has_weights(self, version: int) -> bool:
        return any(name in self._fds for name in holders_of(version))

    @contextmanager
    def lent(self) -> Iterator[int]:
        """Lasts for one worker's life, and gives its end of the socket."""
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            ours.setblocking(False)
            self._fds.send_all(ours)
            loop.add_reader(ours.fileno(), self._fds.receive, ours)
            try:
                yield theirs.fileno()
            finally:
                loop.remove_reader(ours.fileno())
                self._fds.receive(ours)

    def discard(self, *, weights: bool) -> None:
        """Only between two workers."""
        self._fds.drop_all(KV)
        if weights:
            self._fds.drop_all(WEIGHTS)
