"""A way into the daemon for its own children, which need no certificate for it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import grpc

from executor.errors import Fault


@contextmanager
def private_socket(server: grpc.aio.Server) -> Iterator[int]:
    """Gives a descriptor. Whoever inherits it connects to `/proc/self/fd/` and its number.

    The socket's file is gone at once, so no one else can connect, and a crash leaves nothing.
    """
    with ExitStack() as opened:

        def open_path(path: str) -> int:
            opened.callback(os.close, fd := os.open(path, os.O_PATH))
            return fd

        try:
            with tempfile.TemporaryDirectory(prefix="stepring-") as folder:
                # The folder's own path may be too long for a socket.
                path = f"/proc/self/fd/{open_path(folder)}/socket"
                server.add_insecure_port(f"unix:{path}")
                fd = open_path(path)
        except (OSError, RuntimeError) as error:
            raise Fault(f"cannot make a Unix socket in TMPDIR: {error}") from None
        yield fd
