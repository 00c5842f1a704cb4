"""A child process that is always ended and reaped."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial

from executor.logs import log
from executor.output import LineSplitter, Output

PR_SET_CHILD_SUBREAPER = 36
TERMINATE_GRACE = 3.0
KILL_GRACE = 10.0
# A grandchild can hold a dead child's pipes open.
LAST_WORDS_TIMEOUT = 0.03
NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Child:
    """The leader of a process group, whose output comes through two pipes."""

    def __init__(self, pid: int, output: Output) -> None:
        self.pid = pid
        self.output = output
        self.exit_code: int | None = None
        self._pipes: list[tuple[asyncio.BaseTransport, LineSplitter]] = []
        self._exited = asyncio.Event()

    async def ended(self) -> str:
        """Waits for its end and its last output. Returns how it ended, as a phrase."""
        await self._exited.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS_TIMEOUT):
                for _, splitter in self._pipes:
                    await splitter.closed.wait()
        if (code := self.exit_code or 0) >= 0:
            return f"exited with code {code}"
        names = {member.value: member.name for member in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}"

    def signal(self, *numbers: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            for number in numbers:
                if self.exit_code is None:
                    os.kill(self.pid, number)

    def terminate(self) -> None:
        self.signal(signal.SIGTERM, signal.SIGCONT)
        asyncio.get_running_loop().call_later(TERMINATE_GRACE, self.signal, signal.SIGKILL)

    def _reap(self, loop: asyncio.AbstractEventLoop) -> None:
        """A thread, as uvloop keeps SIGCHLD to itself and Ascend hosts' kernels may lack pidfd."""
        ending = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert ending
        self.exit_code = ending.si_status * (1 if ending.si_code == os.CLD_EXITED else -1)
        # Until it is reaped its pid cannot be reused, so this reaches only what it left behind.
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)
        loop.call_soon_threadsafe(self._exited.set)
        with suppress(ChildProcessError):
            while True:  # its orphans, which a subreaper inherits
                os.waitpid(-self.pid, 0)

    async def _stop(self) -> None:
        self.terminate()
        try:
            await asyncio.wait_for(self.ended(), TERMINATE_GRACE + KILL_GRACE)
        except TimeoutError:
            log.error("a process outlived SIGKILL; it is stuck in the kernel", pid=self.pid)
        for transport, _ in self._pipes:
            transport.close()


def inherit_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent has gone."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


@asynccontextmanager
async def run_child(
    start: Callable[[int, int], Awaitable[int]], output: Output
) -> AsyncIterator[Child]:
    """`start` takes a stdout and a stderr, and gives a pid. On leaving: terminate, kill, reap."""
    loop = asyncio.get_running_loop()
    with ExitStack() as stack:
        pipes = {name: os.pipe() for name in ("stdout", "stderr")}
        readers = {name: stack.enter_context(os.fdopen(pipes[name][0], "rb", 0)) for name in pipes}
        try:
            child = Child(await start(pipes["stdout"][1], pipes["stderr"][1]), output)
        finally:
            for _, writer in pipes.values():
                os.close(writer)
        threading.Thread(target=child._reap, args=(loop,), daemon=True).start()
        try:
            for name, reader in readers.items():
                splitter = partial(LineSplitter, name, output)
                child._pipes.append(await loop.connect_read_pipe(splitter, reader))
            yield child
        finally:
            await child._stop()


def run_module(
    module: str, arguments: Sequence[str], output: Output, pass_fds: Sequence[int] = ()
) -> AbstractAsyncContextManager[Child]:
    async def start(stdout: int, stderr: int) -> int:
        environ = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
        # Popen uses vfork and execs at once, while uvloop's subprocesses would fork a live gRPC.
        process = subprocess.Popen(  # noqa: ASYNC220
            # -P keeps a folder of the user's that is named like one of our packages off the path.
            [sys.executable, "-P", "-m", module, *arguments],
            env=environ | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        process.returncode = 0  # so that Popen leaves the reaping to Child
        return process.pid

    return run_child(start, output)
