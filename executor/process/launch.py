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


class LaunchedForkServer(NamedTuple):
    process: Launched
    # For calls to it, and then to the child that resolves the model while it imports torch.
    sockets: list[socket.socket]


_early_fork_servers: list[LaunchedForkServer] = []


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


def launch_fork_server(*, with_resolver: bool) -> LaunchedForkServer:
    """Gives the one that has a head start, or else a new one."""
    if with_resolver and _early_fork_servers:
        return _early_fork_servers.pop()
    with ExitStack() as their_ends, ExitStack() as on_failure:
        ours, fds = [], []
        for _ in range(1 + with_resolver):
            our_end, their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.append(on_failure.enter_context(our_end))
            fds.append(their_ends.enter_context(their_end).fileno())
        process = launch("workers.forkserver", [str(os.getpid()), *map(str, fds)], fds)
        on_failure.pop_all()
    return LaunchedForkServer(process, ours)


@contextmanager
def fork_server_head_start() -> Iterator[None]:
    """Lets it import torch and transformers while this process does its own imports."""
    _early_fork_servers.append(launch_fork_server(with_resolver=True))
    try:
        yield
    finally:
        if _early_fork_servers:
            unused, (calls, resolver) = _early_fork_servers.pop()
            with calls, resolver, unused.stdout, unused.stderr:
                os.kill(unused.pid, signal.SIGKILL)
                os.waitpid(unused.pid, 0)
