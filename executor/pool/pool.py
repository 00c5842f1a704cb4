"""This node's workers: it starts them, reads their replies, and sees them die."""

import asyncio
import os
import signal
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Protocol

from executor.config.topology import RankInfo
from executor.errors import Fault
from executor.logs import log
from executor.plan import Plan
from executor.pool.kept import KeptDescriptors
from executor.pool.watchdog import until_frozen
from executor.pool.worker import Worker, mindie_flags
from executor.process.child import run_child
from executor.process.forkserver import ForkServer
from executor.process.log_pipe import LogPipe
from executor.tasks import Spawn, background_tasks
from executor.transport.outlets import CALL_BYTES, LocalOutlets, shm_prefix
from shm import AsyncReader, PeerGone, Ring
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Reply

REPLY_BYTES = CALL_BYTES | {"step": 1 << 20}
# A worker that one of these has ended may have written anywhere.
CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


class Inlet(Protocol):
    def deliver(self, rank: int, reply: Reply) -> None: ...


class Destination(Protocol):
    """Where replies go: the master's meshes, or a slave's link to the master."""

    def lane(self, mesh: int, name: str) -> Inlet: ...

    def lose_rank(self, rank: int, message: str) -> None:
        """A worker has died, could not start, or has reported an error unasked."""


class Pool:
    _spawn: Spawn  # while it is running

    def __init__(
        self,
        plan: Plan,
        forks: ForkServer,
        outlets: Mapping[int, LocalOutlets],
        destination: Destination,
    ) -> None:
        self.workers: dict[int, Worker] = {}  # the latest of each rank
        self.kept: defaultdict[int, KeptDescriptors] = defaultdict(KeptDescriptors)  # by rank
        self.rank_infos = plan.topology.by_mesh(plan.settings.node_rank)
        self.outlets = outlets
        self.destination = destination
        self._plan = plan
        self._forks = forks
        self._label = shm_prefix()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack, background_tasks() as self._spawn:
            self._plan.spec.scratch_dir = stack.enter_context(
                TemporaryDirectory(prefix=f"{self._label}-")
            )
            yield

    def has_weights(self, rank: int) -> bool:
        return self.kept[rank].has_weights(self._plan.spec.weights_version)

    async def start(self, rank_info: RankInfo) -> None:
        """Returns once it has a process, or the destination has heard why not."""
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
                message += worker.killed_because
                log.warning(message)
                if worker.state == pb.WORKER_STATE_STARTING:
                    message += f" while starting{process.output.last_words}"
                worker.state = pb.WORKER_STATE_DEAD
            if -(process.exit_code or 0) in CRASHES:
                worker.kept.discard(weights=True)
        except (Fault, OSError) as error:
            message = f"rank {rank_info.rank} could not be started: {error}"
        for writer in self.outlets[mesh].rings.values():
            writer.ring.evict(reader)
        self.destination.lose_rank(rank_info.rank, message)
        started.set()
        if latest := self.workers.get(rank_info.rank):
            latest.gone.set()

    @asynccontextmanager
    async def _run(self, rank_info: RankInfo, mesh: int, reader: int) -> AsyncIterator[Worker]:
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
            fds.append(store_fd := stack.enter_context(self.kept[rank_info.rank].lent()))
            flags += ["--store_fd", str(store_fd)]
            replies = {}
            for lane, size in REPLY_BYTES.items():
                calls = self.outlets[mesh].rings[lane]
                await calls.admit(reader)
                ring = Ring.create(f"{self._label}-{lane}-replies-{rank_info.rank}", size)
                replies[lane] = AsyncReader(stack.enter_context(ring))
                flags += ["--lane", lane, _listed(calls.ring), str(reader), _listed(ring)]
                fds += calls.ring.fds + ring.fds

            async def fork(stdout: int, stderr: int) -> int:
                return await self._forks.fork(flags, {1: stdout, 2: stderr} | {n: n for n in fds})

            output = LogPipe(
                lambda stream, line: log.info(line, rank=rank_info.rank, stream=stream)
            )
            async with run_child(fork, output) as process, background_tasks() as spawn:
                worker = Worker(rank_info, process, self.kept[rank_info.rank], stack_fd)
                for lane, end in replies.items():
                    spawn(self._receive(worker, mesh, lane, end))
                spawn(self._kill_when_frozen(worker))
                yield worker

    async def _kill_when_frozen(self, worker: Worker) -> None:
        timeout = self._plan.settings.freeze_timeout
        await until_frozen(worker, timeout)
        report = await worker.report()
        worker.killed_because = f" after it was frozen for {timeout:g} s ({report.activity})"
        log.warning("a worker is frozen", rank=worker.rank_info.rank, stack=report.stack)
        worker.process.signal(signal.SIGKILL)

    async def _receive(self, worker: Worker, mesh: int, lane: str, reader: AsyncReader) -> None:
        rank, inlet = worker.rank_info.rank, self.destination.lane(mesh, lane)

        def take(message: bytes) -> None:
            reply = Reply.FromString(message)
            if reply.HasField("health"):
                worker.note(reply.health)
            if reply.id:
                inlet.deliver(rank, reply)
            elif reply.HasField("heartbeat"):
                worker.heartbeats += 1
            else:
                why = f"rank {rank} reported an error: {reply.failure.message}"
                self.destination.lose_rank(rank, why)
                # A rebuild under way, or a master that never hears of it, would keep it as healthy.
                worker.process.signal(signal.SIGKILL)

        # A writer that has gone is reported by `_keep`, which knows the signal.
        with suppress(PeerGone):
            await reader.pass_to(take)


def _listed(ring: Ring) -> str:
    return ",".join(map(str, ring.fds))
