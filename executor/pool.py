"""This node's workers: their processes, and the rings that carry the lanes to them."""

import asyncio
import os
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Protocol

from executor.child import run_child
from executor.errors import Fault
from executor.feed import Feed
from executor.fingerprint import fingerprint
from executor.forkserver import ForkServer
from executor.logs import log
from executor.model import read_model
from executor.output import Output
from executor.plan import Plan
from executor.tasks import Spawn, background_tasks
from executor.topology import Seat
from executor.worker import Worker, mindie_flags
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
        self.seats: dict[int, list[Seat]] = {}  # by mesh
        for seat in plan.topology.on_node(plan.settings.node_rank):
            self.seats.setdefault(plan.topology.mesh_of(seat.rank), []).append(seat)
        self._plan = plan
        self._forks = forks
        self._weights = ""  # their fingerprint, from the first worker's start on
        self._listener = listener
        self._label = f"stepring-{os.getpid()}"
        self._feeds: dict[tuple[int, str], Feed] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # A worker takes about twenty descriptors, and the usual soft limit is 1024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        async with AsyncExitStack() as stack, background_tasks() as self._spawn:
            self._plan.spec.scratch_dir = stack.enter_context(
                TemporaryDirectory(prefix=f"{self._label}-")
            )
            for mesh, seats in self.seats.items():
                for lane, size in CALL_BYTES.items():
                    ring = Ring.create(f"{self._label}-{lane}-calls-{mesh}", size, len(seats))
                    feed = self._feeds[mesh, lane] = Feed(stack.enter_context(ring), len(seats))
                    self._spawn(feed.run())
            yield

    def post(self, mesh: int, lane: str, call: bytes) -> None:
        self._feeds[mesh, lane].post(call)

    async def start(self, seat: Seat) -> None:
        """Returns once it has a process, or the listener has heard why not."""
        started = asyncio.Event()
        self._spawn(self._keep(seat, started))
        await started.wait()

    async def _keep(self, seat: Seat, started: asyncio.Event) -> None:
        mesh = self._plan.topology.mesh_of(seat.rank)
        reader = self.seats[mesh].index(seat)
        try:
            async with self._run(seat, mesh, reader) as worker:
                if before := self.workers.get(seat.rank):
                    worker.restarts = before.restarts + 1
                self.workers[seat.rank] = worker
                started.set()
                process = worker.process
                message = f"rank {seat.rank} (pid {process.pid}) {await process.ended()}"
                log.warning(message)
                if worker.state == pb.WORKER_STATE_STARTING:
                    message += f" while starting{process.output.last_words}"
                worker.state = pb.WORKER_STATE_DEAD
        except (Fault, OSError) as error:
            message = f"rank {seat.rank} could not be started: {error}"
        for lane in CALL_BYTES:
            self._feeds[mesh, lane].ring.evict(reader)
        self._listener.on_loss(seat.rank, message)
        started.set()
        if latest := self.workers.get(seat.rank):
            latest.gone.set()

    @asynccontextmanager
    async def _run(self, seat: Seat, mesh: int, reader: int) -> AsyncIterator[Worker]:
        await asyncio.to_thread(self._ensure_same_model)
        with ExitStack() as stack:
            spec_fd, stack_fd = fds = [
                os.memfd_create(f"{self._label}-{name}") for name in ("spec", "stacks")
            ]
            for fd in fds:
                stack.callback(os.close, fd)
            os.write(spec_fd, self._plan.spec.SerializeToString())
            flags = mindie_flags(seat, self._plan.topology, self._label, self._plan.settings.role)
            flags += ["--spec_fd", str(spec_fd), "--stack_fd", str(stack_fd)]
            replies = {}
            for lane, size in REPLY_BYTES.items():
                feed = self._feeds[mesh, lane]
                await feed.admit(reader)
                ring = Ring.create(f"{self._label}-{lane}-replies-{seat.rank}", size)
                replies[lane] = AsyncReader(stack.enter_context(ring))
                flags += ["--lane", lane, _listed(feed.ring), str(reader), _listed(ring)]
                fds += feed.ring.fds + ring.fds

            async def fork(stdout: int, stderr: int) -> int:
                return await self._forks.fork(flags, {1: stdout, 2: stderr} | {n: n for n in fds})

            output = Output(lambda stream, line: log.info(line, rank=seat.rank, stream=stream))
            async with run_child(fork, output) as process, background_tasks() as spawn:
                worker = Worker(seat, process, stack_fd)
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
        rank = worker.seat.rank

        def take(message: bytes) -> None:
            reply = Reply.FromString(message)
            if reply.HasField("standing"):
                worker.note(reply.standing)
            if reply.id:
                self._listener.on_reply(mesh, lane, rank, reply)
            else:
                why = f"rank {rank} reported an error: {reply.failure.message}"
                self._listener.on_loss(rank, why)
                # A rebuild under way, or a master that never hears of it, would keep it as sound.
                worker.process.signal(signal.SIGKILL)

        # A writer that has gone is reported by `_keep`, which knows the signal.
        with suppress(PeerGone):
            await reader.pass_to(take)


def _listed(ring: Ring) -> str:
    return ",".join(map(str, ring.fds))
