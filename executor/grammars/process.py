"""The daemon's end of workers/grammars/__main__.py, which is started when it is first needed."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack, ExitStack

from executor.logs import log
from executor.process.child import Child, adopt
from executor.process.launch import launch
from executor.process.log_pipe import LogPipe
from stepring.v1.executor_pb2 import CompileGrammarResponse
from stepring.v1.worker_pb2 import GrammarTrial, Spec

# A trial's own limit is CPU time. This is for its start, and for a machine that is overloaded.
TRIAL_TIMEOUT = 60.0
_CHUNK_BYTES = 1 << 18


class CompilerProcess:
    _socket: socket.socket

    def __init__(self) -> None:
        self._child: Child | None = None
        self._running = AsyncExitStack()
        self._turn = asyncio.Lock()

    async def close(self) -> None:
        self._child = None
        await self._running.aclose()

    async def attempt(self, trial: GrammarTrial, spec: Spec) -> CompileGrammarResponse:
        """Empty if the trial has died. After an OSError, the next trial gets a new process."""
        ours, theirs = socket.socketpair()
        child = None
        with ours, theirs:
            try:
                async with asyncio.timeout(TRIAL_TIMEOUT):
                    async with self._turn:
                        child = await self._living(spec)
                        socket.send_fds(self._socket, [b"."], [theirs.fileno()])
                    theirs.close()
                    return await _exchange(ours, trial)
            except OSError:
                async with self._turn:
                    if self._child is child:
                        await self.close()
                raise

    async def _living(self, spec: Spec) -> Child:
        if self._child and self._child.exit_code is None:
            return self._child
        await self.close()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._running.enter_context(self._socket).setblocking(False)
        with theirs, ExitStack() as stack:
            page = stack.enter_context(os.fdopen(os.memfd_create("spec"), "wb"))
            page.write(spec.SerializeToString())
            page.flush()
            fds = [page.fileno(), theirs.fileno()]
            process = launch("workers.grammars", [str(os.getpid()), *map(str, fds)], fds)
        output = LogPipe(lambda stream, line: log.info(line, process="grammars", stream=stream))
        self._child = await self._running.enter_async_context(adopt(process, output))
        return self._child


async def _exchange(job: socket.socket, trial: GrammarTrial) -> CompileGrammarResponse:
    loop, answer = asyncio.get_running_loop(), bytearray()
    job.setblocking(False)
    await loop.sock_sendall(job, trial.SerializeToString())
    job.shutdown(socket.SHUT_WR)
    while chunk := await loop.sock_recv(job, _CHUNK_BYTES):
        answer += chunk
    return CompileGrammarResponse.FromString(bytes(answer))
