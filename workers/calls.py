"""The fork server's end of its socket.

A call and then its reply lie in a memfd that comes with the message, since a model's config or
tokenizer can be larger than any message.
"""

import os
import socket
from dataclasses import dataclass

from stepring.v1.worker_pb2 import ForkServerCall, ForkServerReply

MAX_FDS = 253  # the kernel's limit for one message


@dataclass(frozen=True)
class Received:
    call: ForkServerCall
    fds: list[int]  # the call's own
    page: int
    daemon: socket.socket

    def answer(self, reply: ForkServerReply) -> None:
        for fd in self.fds:
            os.close(fd)
        with os.fdopen(self.page, "wb") as page:
            page.seek(0)
            page.truncate()
            page.write(reply.SerializeToString())
        self.daemon.send(b".")


def receive(daemon: socket.socket) -> Received | None:
    """None once the daemon has hung up."""
    data, fds, _, _ = socket.recv_fds(daemon, 1, MAX_FDS)
    if not data:
        return None
    page = fds.pop()
    call = ForkServerCall.FromString(os.pread(page, os.fstat(page).st_size, 0))
    return Received(call, fds, page, daemon)
