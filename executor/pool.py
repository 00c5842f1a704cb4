"""This node's workers: their processes, and the rings that carry the lanes to them."""

import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from executor.child import Child, run_module
from executor.lane import CallError, Lane
from executor.logs import log
from executor.output import Output
from executor.tasks import background_tasks
from executor.topology import Seat
from shm import AsyncReader, AsyncWriter, PeerGone, Ring
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Reply

# Bytes in each lane's rings. A larger message still passes, in pieces.
RING_BYTES = {"step": 4 << 20, "control": 64 << 10}
# Calls have their own deadlines. This one only bounds a single wait on a ring.
RING_TIMEOUT = 3600.0


@dataclass
class Worker:
    seat: Seat
    process: Child
    state: pb.WorkerState.ValueType = pb.WORKER_STATE_STARTING


class Pool:
    def __init__(self, seats: Sequence[Seat], on_loss: Callable[[CallError], None]) -> None:
        """`on_loss` hears of a worker that died, or that reported an error unasked."""
        self.workers: dict[int, Worker] = {}
        self.rendezvous = ""
        self._seats = seats
        self._on_loss = on_loss
        self._lanes = {name: Lane(seat.rank for seat in seats) for name in RING_BYTES}
        self.steps, self.control = self._lanes["step"], self._lanes["control"]

    def mark_all(self, state: pb.WorkerState.ValueType) -> None:
        for worker in self.workers.values():
            worker.state = state

    def fail_calls(self, error: CallError) -> None:
        for lane in self._lanes.values():
            lane.fail_forever(error)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        label = f"stepring-{os.getpid()}"
        async with AsyncExitStack() as stack, background_tasks() as spawn:

            def make_ring(lane: str, role: str, readers: int = 1) -> Ring:
                ring = Ring.create(f"{label}-{lane}-{role}", RING_BYTES[lane], readers)
                return stack.enter_context(ring)

            # A file, as torch's TCPStore would listen on every interface.
            folder = stack.enter_context(TemporaryDirectory(prefix=f"{label}-"))
            self.rendezvous = f"file://{folder}/rendezvous"
            calls = {lane: make_ring(lane, "calls", len(self._seats)) for lane in self._lanes}
            for lane, ring in calls.items():
                spawn(self._send(self._lanes[lane], AsyncWriter(ring)))
            for index, seat in enumerate(self._seats):
                flags, fds = self._flags(index, seat, label), list[int]()
                for lane, ring in calls.items():
                    replies = make_ring(lane, f"replies-{seat.rank}")
                    spawn(self._receive(self._lanes[lane], seat.rank, AsyncReader(replies)))
                    flags += ["--lane", lane, _listed(ring), str(index), _listed(replies)]
                    fds += ring.fds + replies.fds
                process = await stack.enter_async_context(
                    run_module("workers", flags, _logged_output(seat.rank), fds)
                )
                self.workers[seat.rank] = Worker(seat, process)
                spawn(self._watch(self.workers[seat.rank]))
            try:
                yield
            finally:
                # All at once, so that their grace periods overlap.
                for worker in self.workers.values():
                    worker.process.terminate()

    def _flags(self, local_rank: int, seat: Seat, label: str) -> list[str]:
        flags = {
            "local_rank": local_rank,
            "local_world_size": len(self._seats),
            "npu_num_per_dp": len(self._seats),
            "npu_device_id": seat.device_id,
            "parent_pid": os.getpid(),
            "shm_name_prefix": label,
        }
        return [word for name, value in flags.items() for word in (f"--{name}", str(value))]

    async def _send(self, lane: Lane, writer: AsyncWriter) -> None:
        # A reader that has gone is reported by `_watch`, which knows the signal.
        with suppress(PeerGone):
            while True:
                call = await lane.next_unsent()
                await writer.send(call.SerializeToString(), RING_TIMEOUT)

    async def _receive(self, lane: Lane, rank: int, reader: AsyncReader) -> None:
        with suppress(PeerGone):
            while True:
                try:
                    reply = Reply.FromString(await reader.recv(RING_TIMEOUT))
                except TimeoutError:
                    continue
                if reply.id:
                    lane.deliver(rank, reply)
                else:
                    self._lose(rank, f"rank {rank} reported an error: {reply.failure.message}")

    async def _watch(self, worker: Worker) -> None:
        rank, process = worker.seat.rank, worker.process
        message = f"rank {rank} (pid {process.pid}) {await process.ended()}"
        if worker.state == pb.WORKER_STATE_STARTING:
            message += " while starting"
            if lines := process.output.last_lines:
                message += "; its last lines:\n  " + "\n  ".join(lines)
        worker.state = pb.WORKER_STATE_DEAD
        self._lose(rank, message)

    def _lose(self, rank: int, message: str) -> None:
        error = CallError(pb.CODE_UNAVAILABLE, message, [rank])
        self._on_loss(error)
        self.fail_calls(error)


def _listed(ring: Ring) -> str:
    return ",".join(map(str, ring.fds))


def _logged_output(rank: int) -> Output:
    return Output(lambda stream, line: log.info(line, rank=rank, stream=stream))
