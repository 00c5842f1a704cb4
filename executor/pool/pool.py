"""This node's workers: their processes, and the rings that carry the lanes to them."""

import asyncio
import os
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Protocol

from executor.config.topology import RankInfo
from executor.errors import Fault
from executor.logs import log
from executor.model.config import read_model
from executor.model.fingerprint import fingerprint
from executor.plan import Plan
from executor.pool.ring_writer import RingWriter
from executor.pool.worker import Worker, mindie_flags
from executor.process.child import run_child
from executor.process.forkserver import ForkServer
from executor.process.log_pipe import LogPipe
from executor.tasks import Spawn, background_tasks
from shm import AsyncReader, PeerGone, Ring
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Reply

# Bytes in each lane's rings. A larger message still passes, in pieces.
CALL_BYTES = {"step": 4 << 20, "control": 16 << 10, "transfer": 64 << 10, "recovery": 16 << 10}
REPLY_BYTES = CALL_BYTES | {"step": 1 << 20}


class Listener(Protocol):
    def on_reply(self, mesh: int, lane: str, rank: int, reply: Reply) -> None: ...

    def on_loss(self, rank: int, message: str) -> None:
        """A worker has died, could not start, or has reported an error unasked."""


class Pool:
    _spawn: Spawn  # while it is running

    def __init__(self, plan: Plan, forks: ForkServer, listener: Listener) -> None:
        self.workers: dict[int, Worker] = {}  # the latest of each rank
        self.rank_infos: dict[int, list[RankInfo]] = {}  # by mesh
        for rank_info in plan.topology.on_node(plan.settings.node_rank):
            self.rank_infos.setdefault(plan.topology.mesh_of(rank_info.rank), []).append(rank_info)
        self._plan = plan
        self._forks = forks
        self._weights = ""  # their fingerprint, from the first worker's start on
        self._listener = listener
        self._label = f"stepring-{os.getpid()}"
        self._feeds: dict[tuple[int, str], RingWriter] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # A worker takes about twenty descriptors, and the usual soft limit is 1024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        async with AsyncExitStack() as stack, background_tasks() as self._spawn:
            self._plan.spec.scratch_dir = stack.enter_context(
                TemporaryDirectory(prefix=f"{self._label}-")
            )
            for mesh, rank_infos in self.rank_infos.items():
                for lane, size in CALL_BYTES.items():
                    ring = Ring.create(f"{self._label}-{lane}-calls-{mesh}", size, len(rank_infos))
                    feed = self._feeds[mesh, lane] = RingWriter(
                        stack.enter_context(ring), len(rank_infos)
                    )
                    self._spawn(feed.run())
            yield

    def post(self, mesh: int, lane: str, call: bytes) -> None:
        self._feeds[mesh, lane].post(call)

    async def start(self, rank_info: RankInfo) -> None:
        """Returns once it has a process, or the listener has heard why not."""
        started = asyncio.Event()
        self._spawn(self._keep(rank_info, started))
        await started.wait()

    async def _keep(self, rank_info: RankInfo, started: asyncio.Event) -> None:
        mesh = self._plan.topology.mesh_of(rank_info.rank)
        reader = self.rank_infos[mesh].index(rank_info)
        try:
            async with self._run(rank_info, mesh, reader) as worker:
                if before := self.workers.get(rank_info.rank):
                    worker.restarts = before.restarts + 1
                self.workers[rank_info.rank] = worker
                started.set()
                process = worker.process
                message = f"rank {rank_info.rank} (pid {process.pid}) {await process.ended()}"
                log.warning(message)
                if worker.state == pb.WORKER_STATE_STARTING:
                    message += f" while starting{process.output.last_words}"
                worker.state = pb.WORKER_STATE_DEAD
        except (Fault, OSError) as error:
            message = f"rank {rank_info.rank} could not be started: {error}"
        for lane in CALL_BYTES:
            self._feeds[mesh, lane].ring.evict(reader)
        self._listener.on_loss(rank_info.rank, message)
        started.set()
        if latest := self.workers.get(rank_info.rank):
            latest.gone.set()

    @asynccontextmanager
    async def _run(self, rank_info: RankInfo, mesh: int, reader: int) -> AsyncIterator[Worker]:
        await asyncio.to_thread(self._ensure_same_model)
        with ExitStack() as stack:
            spec_fd, stack_fd = fds = [
                os.memfd_create(f"{self._label}-{name}") for name in ("spec", "stacks")
            ]
            for fd in fds:
                stack.callback(os.close, fd)
            os.write(spec_fd, self._plan.spec.SerializeToString())
            flags = mindie_flags(
                rank_info, self._plan.topology, self._label, self._plan.settings.role
            )
            flags += ["--spec_fd", str(spec_fd), "--stack_fd", str(stack_fd)]
            replies = {}
            for lane, size in REPLY_BYTES.items():
                feed = self._feeds[mesh, lane]
                await feed.admit(reader)
                ring = Ring.create(f"{self._label}-{lane}-replies-{rank_info.rank}", size)
                replies[lane] = AsyncReader(stack.enter_context(ring))
                flags += ["--lane", lane, _listed(feed.ring), str(reader), _listed(ring)]
                fds += feed.ring.fds + ring.fds

            async def fork(stdout: int, stderr: int) -> int:
                return await self._forks.fork(flags, {1: stdout, 2: stderr} | {n: n for n in fds})

            output = LogPipe(
                lambda stream, line: log.info(line, rank=rank_info.rank, stream=stream)
            )
            async with run_child(fork, output) as process, background_tasks() as spawn:
                worker = Worker(rank_info, process, stack_fd)
                for lane, end in replies.items():
                    spawn(self._receive(worker, mesh, lane, end))
                yield worker

    def _ensure_same_model(self) -> None:
        """A replacement that loaded other weights than its peers would give wrong tokens."""
        model = self._plan.model
        weights = fingerprint(model.folder)
        self._weights = self._weights or weights
        if weights != self._weights or read_model(model.folder, 1).config != model.config:
            raise Fault(f"the model in {model.folder} has changed since the daemon started")

    async def _receive(self, worker: Worker, mesh: int, lane: str, reader: AsyncReader) -> None:
        rank = worker.rank_info.rank

        def take(message: bytes) -> None:
            reply = Reply.FromString(message)
            if reply.HasField("health"):
                worker.note(reply.health)
            if reply.id:
                self._listener.on_reply(mesh, lane, rank, reply)
            else:
                why = f"rank {rank} reported an error: {reply.failure.message}"
                self._listener.on_loss(rank, why)
                # A rebuild under way, or a master that never hears of it, would keep it as healthy.
                worker.process.signal(signal.SIGKILL)

        # A writer that has gone is reported by `_keep`, which knows the signal.
        with suppress(PeerGone):
            await reader.pass_to(take)


def _listed(ring: Ring) -> str:
    return ",".join(map(str, ring.fds))
