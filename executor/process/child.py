"""A child process that is always ended and reaped."""

import asyncio
import ctypes
import os
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from executor.logs import log
from executor.process.launch import Launched
from executor.process.log_pipe import LineSplitter, LogPipe

PR_SET_CHILD_SUBREAPER = 36
TERMINATE_GRACE = 3.0
KILL_GRACE = 10.0
# A grandchild can hold a dead child's pipes open.
LAST_WORDS_TIMEOUT = 0.03


class Child:
    """The leader of a process group, whose output comes through two pipes."""

    def __init__(self, pid: int, output: LogPipe) -> None:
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
    start: Callable[[int, int], Awaitable[int]], output: LogPipe
) -> AsyncIterator[Child]:
    """`start` takes a stdout and a stderr, and gives a pid."""
    with ExitStack() as stack:
        pipes = os.pipe(), os.pipe()
        stdout, stderr = (stack.enter_context(os.fdopen(reader, "rb", 0)) for reader, _ in pipes)
        try:
            pid = await start(*(writer for _, writer in pipes))
        finally:
            for _, writer in pipes:
                os.close(writer)
        async with adopt(Launched(pid, stdout, stderr), output) as child:
            yield child


@asynccontextmanager
async def adopt(process: Launched, output: LogPipe) -> AsyncIterator[Child]:
    """On leaving: terminate, kill, reap."""
    loop, child = asyncio.get_running_loop(), Child(process.pid, output)
    with process.stdout, process.stderr:
        threading.Thread(target=child._reap, args=(loop,), daemon=True).start()
        try:
            for name, reader in ("stdout", process.stdout), ("stderr", process.stderr):
                splitter = partial(LineSplitter, name, output)
                child._pipes.append(await loop.connect_read_pipe(splitter, reader))
            yield child
        finally:
            await child._stop()
