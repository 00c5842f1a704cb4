"""A table of named descriptors, and the messages that keep a copy of it in another process."""

import json
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

MAX_FDS = 253  # the kernel's limit for one message
MAX_MESSAGE_BYTES = 1 << 17


class Table(dict[str, int]):
    """It owns its descriptors."""

    def change(self, put: Mapping[str, int], drop: Iterable[str] = ()) -> None:
        for name in (*drop, *put):
            if name in self:
                os.close(self.pop(name))
        self.update(put)

    def drop_all(self, prefix: str = "") -> None:
        self.change({}, [name for name in self if name.startswith(prefix)])

    def send_all(self, peer: socket.socket) -> None:
        entries = list(self.items())
        for start in range(0, len(entries), MAX_FDS):
            send(peer, dict(entries[start : start + MAX_FDS]))

    def receive(self, peer: socket.socket) -> bool:
        """Applies the changes that wait on a non-blocking socket. False once its peer has gone."""
        with suppress(BlockingIOError):
            while True:
                # A peer that left ours unread says so once, ahead of its own messages.
                with suppress(ConnectionResetError):
                    data, fds, _, _ = socket.recv_fds(peer, MAX_MESSAGE_BYTES, MAX_FDS)
                    if not data:
                        return False
                    for fd in fds:
                        os.set_inheritable(fd, False)
                    names, drop = json.loads(data)
                    self.change(dict(zip(names, fds, strict=True)), drop)
        return True

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for fd in self.values():
            close(fd)


def send(peer: socket.socket, put: Mapping[str, int], drop: Iterable[str] = ()) -> None:
    """The kernel holds the descriptors until they are read, also if the sender dies."""
    socket.send_fds(peer, [json.dumps([list(put), list(drop)]).encode()], list(put.values()))
