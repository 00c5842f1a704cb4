"""The daemon's end of stepring/gateway/hosted.py, which starts when a gateway first attaches."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.process.child import adopt
from executor.process.launch import Launched, launch
from executor.process.log_pipe import LogPipe
from executor.tasks import Spawn, background_tasks

START_TIMEOUT = 60.0
STOP_TIMEOUT = 3.0
LISTEN_SECONDS = 0.5


class SchedulerProcess:
    _spawn: Spawn

    def __init__(self, own_socket: int, lifecycle: Lifecycle, freeze_timeout: float) -> None:
        """`own_socket` is a descriptor that names the daemon's private socket."""
        self._own_socket = own_socket
        self._lifecycle = lifecycle
        self._freeze_timeout = freeze_timeout
        self._control: socket.socket | None = None
        self._overseeing: asyncio.Task[None] | None = None
        self._is_stopped = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with background_tasks() as self._spawn:
            self._spawn(self._stop_when_over())
            try:
                yield
            finally:
                self._stop()
            if self._overseeing:  # it has the last tokens of the drain to pass on
                await asyncio.wait([self._overseeing], timeout=STOP_TIMEOUT)

    def connect(self) -> socket.socket:
        """A socket that leads to the scheduler, for one gateway. Raises OSError."""
        if self._is_stopped:
            raise ConnectionRefusedError("the daemon is stopping")
        self._control = self._control or self._start()
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def _start(self) -> socket.socket:
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(control).setblocking(False)
            fds = [self._own_socket, theirs.fileno()]
            arguments = os.getpid(), *fds, logging.getLogger("stepring").getEffectiveLevel()
            process = launch("stepring.gateway.hosted", [*map(str, arguments)], fds)
            on_failure.pop_all()
        log.info("started the gateways' scheduler", pid=process.pid)
        self._overseeing = self._spawn(self._oversee(process, control))
        return control

    async def _oversee(self, process: Launched, control: socket.socket) -> None:
        """Its end closes the gateways' streams. They attach again, and so start the next."""
        async with adopt(process, LogPipe(_log_line)) as child:
            with control:
                try:
                    is_frozen = await self._listen(control)
                finally:
                    self._control = None
            if is_frozen:
                child.signal(signal.SIGKILL)
            ending = await child.ended()
            if not self._is_stopped:
                ending = f"was frozen for {self._freeze_timeout:g} s" if is_frozen else ending
                why = child.output.last_words if (child.exit_code or 0) > 0 else ""
                log.error(f"the gateways' scheduler {ending}{why}", pid=child.pid)

    async def _listen(self, control: socket.socket) -> bool:
        """To its heartbeat, until it has ended, or is frozen. Returns whether it is frozen."""
        loop, left = asyncio.get_running_loop(), START_TIMEOUT
        while left > 0:
            try:
                if not await asyncio.wait_for(loop.sock_recv(control, 1), LISTEN_SECONDS):
                    return False
                left = max(self._freeze_timeout, 2 * LISTEN_SECONDS)
            except TimeoutError:
                left -= LISTEN_SECONDS  # not by the clock, since the daemon itself may have stood
            except OSError:
                return False
        return True

    async def _stop_when_over(self) -> None:
        """Streams that the drain has cut off move now, and not after the workers have stopped."""
        await self._lifecycle.over.wait()
        self._stop()

    def _stop(self) -> None:
        self._is_stopped = True
        if self._control:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)


def _log_line(stream: str, line: str) -> None:
    level, _, message = line.partition(" ")
    if stream == "stdout" and level.isdecimal():
        log.log(int(level), message, process="scheduler")
    else:
        log.info(line, process="scheduler", stream=stream)
