"""The daemon's end of the fork server, from which every worker starts without importing."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from executor.errors import Fault
from executor.logs import log
from executor.process.child import KILL_GRACE, Child, adopt, inherit_orphans
from executor.process.launch import launch_fork_server
from executor.process.log_pipe import LogPipe
from executor.tasks import Spawn, background_tasks
from stepring.v1.worker_pb2 import Findings, Fork, ForkServerCall, ForkServerReply, Spec

MAX_OUTCOME_BYTES = 1 << 18
FORK_TIMEOUT = 20.0
RESTART_DELAY = 1.0


class ForkServer:
    """Its workers are the daemon's own children, so it can die and be started again under them."""

    _child: Child
    _socket: socket.socket

    def __init__(self, timeout: float, spawn: Spawn) -> None:
        self._timeout = timeout
        self._spawn = spawn
        self._process = AsyncExitStack()
        self._turn = asyncio.Lock()
        self._spec: Spec | None = None  # once it has been examined

    async def examine(self, spec: Spec, *, preload: bool) -> Findings:
        """Gives the spec with its choices made, or its problems. Touches no weights."""
        async with self._turn:
            findings = (await self._order(ForkServerCall(choose=spec), self._timeout)).findings
            if findings.problems or findings.faults:
                return findings
            if preload:
                await self._preload(findings.spec)
                self._spec = findings.spec
                self._spawn(self._keep_warm())
            checked = (
                await self._order(ForkServerCall(check=findings.spec), self._timeout)
            ).findings
        checked.notes.extend(findings.notes)
        return checked

    async def fork(self, arguments: Sequence[str], fds: Mapping[int, int]) -> int:
        """`fds` maps each of the worker's descriptors to ours. Returns its pid."""
        order = ForkServerCall(fork=Fork(arguments=arguments, fds=fds))
        async with self._turn:
            await self._revive()
            return (await self._order(order, FORK_TIMEOUT, list(fds.values()))).pid

    async def _start(self) -> None:
        await self._process.aclose()
        process, self._socket = launch_fork_server()
        self._process.enter_context(self._socket).setblocking(False)
        output = LogPipe(lambda stream, line: log.info(line, process="fork server", stream=stream))
        self._child = await self._process.enter_async_context(adopt(process, output))

    async def _preload(self, spec: Spec) -> None:
        try:
            await self._order(ForkServerCall(preload=spec), self._timeout)
        except Fault as fault:
            log.warning(f"each worker will import the backend by itself, since {fault}")
            await self._start()
            await self._order(ForkServerCall(choose=spec), self._timeout)

    async def _revive(self) -> None:
        if self._child.exit_code is not None and self._spec:
            log.warning(f"the fork server {await self._child.ended()}; starting another")
            await self._start()
            await self._preload(self._spec)

    async def _keep_warm(self) -> None:
        while True:
            await self._child.ended()
            with suppress(Fault):  # the next fork reports it
                async with self._turn:
                    await self._revive()
            await asyncio.sleep(RESTART_DELAY)

    async def _order(
        self, order: ForkServerCall, timeout: float, fds: Sequence[int] = ()
    ) -> ForkServerReply:
        loop, answer = asyncio.get_running_loop(), b""
        try:
            async with asyncio.timeout(timeout):
                with suppress(OSError):
                    socket.send_fds(self._socket, [order.SerializeToString()], fds)
                    answer = await loop.sock_recv(self._socket, MAX_OUTCOME_BYTES)
                if answer:
                    return ForkServerReply.FromString(answer)
                ending = await self._child.ended()
        except TimeoutError:
            self._child.signal(signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._child.ended(), KILL_GRACE)
            ending = f"did not answer in {timeout:g} s"
        raise Fault(f"the process that starts workers {ending}{self._child.output.last_words}")


@asynccontextmanager
async def fork_server(timeout: float) -> AsyncIterator[ForkServer]:
    """`timeout` is for its imports, and for each check."""
    inherit_orphans()
    async with AsyncExitStack() as stack, background_tasks() as spawn:
        server = ForkServer(timeout, spawn)
        stack.push_async_callback(server._process.aclose)
        await server._start()
        yield server
