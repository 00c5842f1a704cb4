"""The daemon's end of the fork server, from which every worker starts without importing."""

import asyncio
import os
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
from stepring.v1.worker_pb2 import (
    Findings,
    Fork,
    ForkServerCall,
    ForkServerReply,
    Resolve,
    ResolvedModel,
    Spec,
)

FORK_TIMEOUT = 20.0
RESTART_DELAY = 1.0


class ForkServer:
    """Its workers are the daemon's own children, so it can die and be started again under them."""

    _child: Child
    _socket: socket.socket
    _resolver: socket.socket  # see workers/resolver/early.py

    def __init__(self, timeout: float, spawn: Spawn) -> None:
        self._timeout = timeout
        self._spawn = spawn
        self._process = AsyncExitStack()
        self._turn = asyncio.Lock()
        self._spec: Spec | None = None  # once it has been examined

    async def resolve(self, call: Resolve) -> ResolvedModel:
        """Once, before any other call."""
        order = ForkServerCall(resolve=call)
        async with self._turn:
            with self._resolver:
                # The model's own code may need torch, which the early resolver goes without.
                if not call.trust_remote_code:
                    try:
                        async with asyncio.timeout(self._timeout):
                            if reply := await _exchange(self._resolver, order):
                                return reply.model
                    except TimeoutError:
                        raise Fault(
                            f"reading the model in {call.model_dir} took over {self._timeout:g} s"
                        ) from None
            return (await self._order(order, self._timeout)).model

    async def examine(self, spec: Spec, *, preload: bool, fully: bool) -> Findings:
        """Gives the spec with its choices made, or its problems. Touches no weights."""
        async with self._turn:
            findings = (await self._order(ForkServerCall(choose=spec), self._timeout)).findings
            if findings.problems or findings.faults:
                return findings
            if preload:
                await self._preload(findings.spec)
                self._spec = findings.spec
                self._spawn(self._keep_warm())
            spec = findings.spec
            order = ForkServerCall(check_fully=spec) if fully else ForkServerCall(check=spec)
            checked = (await self._order(order, self._timeout)).findings
        checked.notes.extend(findings.notes)
        return checked

    async def fork(self, arguments: Sequence[str], fds: Mapping[int, int]) -> int:
        """`fds` maps each of the worker's descriptors to ours. Returns its pid."""
        order = ForkServerCall(fork=Fork(arguments=arguments, fds=fds))
        async with self._turn:
            await self._revive()
            self._child.signal(signal.SIGCONT)  # whatever stopped a worker may have stopped it too
            return (await self._order(order, FORK_TIMEOUT, list(fds.values()))).pid

    async def _start(self, *, with_resolver: bool = False) -> None:
        await self._process.aclose()
        process, sockets = launch_fork_server(with_resolver=with_resolver)
        for each in sockets:
            self._process.enter_context(each).setblocking(False)
        self._socket = sockets[0]
        if with_resolver:
            self._resolver = sockets[1]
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
        try:
            async with asyncio.timeout(timeout):
                if reply := await _exchange(self._socket, order, fds):
                    return reply
                ending = await self._child.ended()
        except TimeoutError:
            self._child.signal(signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._child.ended(), KILL_GRACE)
            ending = f"did not answer in {timeout:g} s"
        raise Fault(f"the process that starts workers {ending}{self._child.output.last_words}")


async def _exchange(
    server: socket.socket, order: ForkServerCall, fds: Sequence[int] = ()
) -> ForkServerReply | None:
    """None if it has hung up. See workers/calls.py."""
    with os.fdopen(os.memfd_create("call"), "w+b") as page:
        page.write(order.SerializeToString())
        page.flush()
        with suppress(OSError):
            socket.send_fds(server, [b"."], [*fds, page.fileno()])
            if await asyncio.get_running_loop().sock_recv(server, 1):
                size = os.fstat(page.fileno()).st_size
                return ForkServerReply.FromString(os.pread(page.fileno(), size, 0))
    return None


@asynccontextmanager
async def fork_server(timeout: float) -> AsyncIterator[ForkServer]:
    """`timeout` is for its imports, and for each check."""
    inherit_orphans()
    async with AsyncExitStack() as stack, background_tasks() as spawn:
        server = ForkServer(timeout, spawn)
        stack.push_async_callback(server._process.aclose)
        await server._start(with_resolver=True)
        yield server
