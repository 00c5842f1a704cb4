"""A TCP proxy on loopback that stands for the network between two nodes."""

import select
import socket
import struct
import threading
from contextlib import suppress

POLL_SECONDS = 0.02
RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Cable:
    """While it is "silent" nothing passes, not even a close, and all of it arrives afterwards.

    While it is "reset", every connection is, old or new.
    """

    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self.state = "up"
        self.dials = 0
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._peers = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    @property
    def connections(self):
        return len(self._peers) // 2

    def close(self):
        self._closed.set()
        self._thread.join()
        self._reset_all()
        self._listener.close()

    def _run(self):
        while not self._closed.is_set():
            ready, _, _ = select.select([self._listener, *self._peers], [], [], POLL_SECONDS)
            if self.state == "silent":
                self._closed.wait(POLL_SECONDS)
                continue
            if self._listener in ready:
                self._accept()
            if self.state == "reset":
                self._reset_all()
            for end in ready:
                if end in self._peers:
                    self._pass_on(end)

    def _accept(self):
        near, _ = self._listener.accept()
        self.dials += 1
        try:
            far = socket.create_connection(self._target, timeout=10)
        except OSError:
            near.close()
            return
        self._peers |= {near: far, far: near}
        for end in (near, far):
            end.settimeout(10)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _pass_on(self, end):
        with suppress(OSError):
            if data := end.recv(1 << 16):
                self._peers[end].sendall(data)
                return
        self._peers.pop(other := self._peers.pop(end)).close()
        other.close()

    def _reset_all(self):
        for end in self._peers:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            end.close()
        self._peers.clear()
