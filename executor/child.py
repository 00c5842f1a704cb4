"""A child process that is always ended and reaped."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from executor.logs import log
from executor.output import LineSplitter, Output

TERMINATE_GRACE = 3.0
KILL_GRACE = 10.0
# A grandchild can hold a dead child's pipes open.
LAST_WORDS_TIMEOUT = 0.03
NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class Child:
    def __init__(self, process: subprocess.Popen[bytes], output: Output) -> None:
        self.pid = process.pid
        self.output = output
        self._process = process
        self._pipes: list[tuple[asyncio.BaseTransport, LineSplitter]] = []
        self._exited = asyncio.Event()

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    async def ended(self) -> str:
        """Waits for its end and its last output. Returns how it ended, as a phrase."""
        await self._exited.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS_TIMEOUT):
                for _, splitter in self._pipes:
                    await splitter.closed.wait()
        code = self._process.returncode
        if code >= 0:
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

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()

        # A thread, as uvloop keeps SIGCHLD to itself and Ascend hosts' kernels often lack pidfd.
        def reap() -> None:
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            # Until it is reaped its pid cannot be reused, so this reaches only what it left behind.
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            loop.call_soon_threadsafe(self._exited.set)

        threading.Thread(target=reap, name=f"reap-{self.pid}", daemon=True).start()
        for stream in ("stdout", "stderr"):
            splitter = partial(LineSplitter, stream, self.output)
            self._pipes.append(
                await loop.connect_read_pipe(splitter, getattr(self._process, stream))
            )

    async def _stop(self) -> None:
        self.terminate()
        try:
            await asyncio.wait_for(self.ended(), TERMINATE_GRACE + KILL_GRACE)
        except TimeoutError:
            log.error("a process outlived SIGKILL; it is stuck in the kernel", pid=self.pid)
        for transport, _ in self._pipes:
            transport.close()


@asynccontextmanager
async def run_module(
    module: str, arguments: Sequence[str], output: Output, pass_fds: Sequence[int] = ()
) -> AsyncIterator[Child]:
    """Runs `python -m module` in a process group of its own. On leaving: terminate, kill, reap."""
    environ = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    # Popen uses vfork and execs at once, while uvloop's subprocesses would fork a live gRPC.
    process = subprocess.Popen(  # noqa: ASYNC220
        # -P keeps a folder of the user's that is named like one of our packages off the path.
        [sys.executable, "-P", "-m", module, *arguments],
        env=environ | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    child = Child(process, output)
    try:
        await child._watch()
        yield child
    finally:
        await child._stop()
