"""Starts Python processes. It needs no library, so that the fork server can start before them."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Launched(NamedTuple):
    """Whoever has it must reap the process and close the pipes."""

    pid: int
    stdout: IO[bytes]
    stderr: IO[bytes]


_early_fork_servers: list[tuple[Launched, socket.socket]] = []


def launch(module: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> Launched:
    environ = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    # Popen uses vfork and execs at once, while uvloop's subprocesses would fork a live gRPC.
    process = subprocess.Popen(
        # -P keeps a folder of the user's that is named like one of our packages off the path.
        [sys.executable, "-P", "-m", module, *arguments],
        bufsize=0,
        env=environ | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    process.returncode = 0  # so that Popen leaves the reaping to the caller
    assert process.stdout
    assert process.stderr
    return Launched(process.pid, process.stdout, process.stderr)


def launch_fork_server() -> tuple[Launched, socket.socket]:
    """Gives the one that has a head start, or else a new one, with the socket for its orders."""
    if _early_fork_servers:
        return _early_fork_servers.pop()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, ExitStack() as on_failure:
        on_failure.enter_context(ours)
        arguments = [str(os.getpid()), str(theirs.fileno())]
        launched = launch("workers.forkserver", arguments, [theirs.fileno()])
        on_failure.pop_all()
    return launched, ours


@contextmanager
def fork_server_head_start() -> Iterator[None]:
    """Lets it import torch while this process does its own imports."""
    _early_fork_servers.append(launch_fork_server())
    try:
        yield
    finally:
        if _early_fork_servers:
            unused, orders = _early_fork_servers.pop()
            with orders, unused.stdout, unused.stderr:
                os.kill(unused.pid, signal.SIGKILL)
                os.waitpid(unused.pid, 0)
