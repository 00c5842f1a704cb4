"""Where a lane's calls leave the daemon: into this node's rings, or over the link to a slave."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

from executor.tasks import background_tasks
from executor.transport.link import Link
from executor.transport.ring_writer import MAX_QUEUED, RingWriter
from shm import Ring
from stepring.v1.cluster_pb2 import MasterMessage, Relayed, SlaveMessage

# Bytes in each lane's ring. A larger message still passes, in pieces.
CALL_BYTES = {"step": 4 << 20, "control": 1 << 20, "transfer": 64 << 10, "recovery": 16 << 10}
# It has no ring: each node's daemon answers it for its workers.
PROCESS_LANE = "process"
LANES = (*CALL_BYTES, PROCESS_LANE)


class Outlet(Protocol):
    def post(self, call: bytes, /) -> None:
        """Never waits. A call that cannot be delivered fails by its deadline."""


class CallQueue(asyncio.Queue[bytes]):
    def post(self, call: bytes) -> None:
        with suppress(asyncio.QueueFull):
            self.put_nowait(call)


@dataclass
class LocalOutlets:
    """To the workers that one mesh has on this node."""

    rings: dict[str, RingWriter] = field(default_factory=dict)
    process_calls: CallQueue = field(default_factory=lambda: CallQueue(MAX_QUEUED))

    def of(self, lane: str) -> Outlet:
        return self.process_calls if lane == PROCESS_LANE else self.rings[lane]


@dataclass
class SlaveOutlets:
    """To a slave's workers, for as long as it has a link."""

    link: Link[MasterMessage, SlaveMessage] | None = None

    def of(self, mesh: int, lane: str) -> Outlet:
        return _RemoteOutlet(self, mesh, lane)


@dataclass(frozen=True)
class _RemoteOutlet:
    slave: SlaveOutlets
    mesh: int
    lane: str

    def post(self, call: bytes) -> None:
        if link := self.slave.link:
            link.send(MasterMessage(call=Relayed(mesh=self.mesh, lane=self.lane, body=call)))


def shm_prefix() -> str:
    """Of the names that this daemon's shared memory has in /proc."""
    return f"stepring-{os.getpid()}"


@asynccontextmanager
async def local_outlets(workers: Mapping[int, int]) -> AsyncIterator[dict[int, LocalOutlets]]:
    """`workers` has how many each mesh has on this node. Gives the outlets by mesh."""
    outlets = {mesh: LocalOutlets() for mesh in workers}
    with ExitStack() as stack:
        async with background_tasks() as spawn:
            for mesh, readers in workers.items():
                for lane, size in CALL_BYTES.items():
                    ring = Ring.create(f"{shm_prefix()}-{lane}-calls-{mesh}", size, readers)
                    writer = RingWriter(stack.enter_context(ring), readers)
                    outlets[mesh].rings[lane] = writer
                    spawn(writer.run())
            yield outlets
