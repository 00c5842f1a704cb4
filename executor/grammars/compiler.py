"""Gives the one verdict on a grammar, so that ranks never have to agree on one.

Nearly all grammars take milliseconds. Each first gets a short trial, and those that outlast it wait
for a long one in a queue of their own, where they hold up only each other.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.grammars.process import CompilerProcess
from executor.tasks import Spawn, background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, GrammarTrial, Spec

FIELD = "sampling.grammar"
SHORT_SECONDS = 0.1
PREPARE_TIMEOUT = 20.0
MAX_WAITING, MAX_WAITING_LONG = 1024, 16
CACHE_BYTES, ENTRY_BYTES = 64 << 20, 4096
# Of a compiled grammar to its source, in which a character may need an escape of six.
MAX_GROWTH = 8


@dataclass(frozen=True)
class _Verdict:
    response: pb.CompileGrammarResponse
    is_slow: bool = False

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.response.grammar.compiled)


class GrammarCompiler:
    def __init__(self) -> None:
        self._process = CompilerProcess()
        self._spawn: Spawn | None = None  # while it is running
        self._verdicts: dict[bytes, _Verdict] = {}  # the longest unused first
        self._bytes = 0
        self._deciding: dict[bytes, asyncio.Task[_Verdict]] = {}
        self._waiting_long = 0
        # By whether the grammar is slow.
        self._trials = {False: asyncio.Semaphore(4), True: asyncio.Semaphore(1)}
        self._preparations = {False: asyncio.Semaphore(4), True: asyncio.Semaphore(2)}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background_tasks() as self._spawn:
                try:
                    yield
                finally:
                    self._spawn = None
        finally:
            await self._process.close()

    async def compile(
        self, grammar: pb.Grammar, spec: Spec, meshes: Meshes
    ) -> pb.CompileGrammarResponse:
        if problem := spec.vocabulary.problem:
            return _refused(pb.CODE_INVALID_ARGUMENT, f"cannot be used: {problem}").response
        body, most = grammar.SerializeToString(), spec.limits.max_grammar_bytes
        if len(body) > most * (MAX_GROWTH if grammar.HasField("compiled") else 1):
            why = f"{len(body)} bytes are over max_grammar_bytes, {most}"
            return _refused(pb.CODE_RESOURCE_EXHAUSTED, why).response
        verdict = await self._verdict(sha256(body).digest(), grammar, spec)
        if compiled := verdict.response.grammar.compiled:
            async with self._preparations[verdict.is_slow]:
                await asyncio.gather(*(_prepare(mesh, compiled) for mesh in meshes))
        return verdict.response

    async def _verdict(self, key: bytes, grammar: pb.Grammar, spec: Spec) -> _Verdict:
        if known := self._verdicts.pop(key, None):
            self._verdicts[key] = known
            return known
        if key not in self._deciding:
            if not self._spawn:
                return _refused(pb.CODE_UNAVAILABLE, "the daemon is stopping")
            if len(self._deciding) >= MAX_WAITING:
                return _refused(pb.CODE_UNAVAILABLE, "too many grammars are being compiled")
            self._deciding[key] = self._spawn(self._decide(key, grammar, spec))
        return await asyncio.shield(self._deciding[key])  # which other callers may share

    async def _decide(self, key: bytes, grammar: pb.Grammar, spec: Spec) -> _Verdict:
        try:
            verdict = await self._try(grammar, spec, is_slow=False)
            if not verdict.response.WhichOneof("outcome"):
                verdict = await self._try_at_length(grammar, spec)
        finally:
            del self._deciding[key]
        if verdict.response.grammar.ByteSize() > MAX_GROWTH * spec.limits.max_grammar_bytes:
            verdict = _refused(pb.CODE_RESOURCE_EXHAUSTED, "is too large once it is compiled")
        if verdict.response.error.code != pb.CODE_UNAVAILABLE:
            self._verdicts[key] = verdict
            self._bytes += verdict.size
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._verdicts.pop(next(iter(self._verdicts))).size
        return verdict

    async def _try_at_length(self, grammar: pb.Grammar, spec: Spec) -> _Verdict:
        if self._waiting_long >= MAX_WAITING_LONG:
            return _refused(pb.CODE_UNAVAILABLE, "too many slow grammars are being compiled")
        self._waiting_long += 1
        try:
            verdict = await self._try(grammar, spec, is_slow=True)
        finally:
            self._waiting_long -= 1
        if not verdict.response.WhichOneof("outcome"):
            return _refused(pb.CODE_UNAVAILABLE, "the grammar compiler has died")
        return verdict

    async def _try(self, grammar: pb.Grammar, spec: Spec, is_slow: bool) -> _Verdict:
        seconds = spec.limits.max_grammar_seconds if is_slow else SHORT_SECONDS
        async with self._trials[is_slow]:
            try:
                trial = GrammarTrial(grammar=grammar, cpu_seconds=seconds)
                return _Verdict(await self._process.attempt(trial, spec), is_slow)
            except OSError as error:
                return _refused(pb.CODE_UNAVAILABLE, f"the grammar compiler failed: {error!r}")


async def _prepare(mesh: Mesh, compiled: bytes) -> None:
    """A rank that misses this compiles the grammar when it meets it."""
    if mesh.is_healthy:
        with suppress(CallError):
            await mesh.control.call(Call(prepare_grammar=compiled), PREPARE_TIMEOUT)


def _refused(code: pb.Code.ValueType, why: str) -> _Verdict:
    error = pb.Error(code=code, message=f"{FIELD}: {why}", field=FIELD)
    return _Verdict(pb.CompileGrammarResponse(error=error))
