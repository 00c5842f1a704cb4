"""A slave's way back to the master, for its workers' replies and losses."""

from dataclasses import dataclass

from executor.transport.link import Link
from stepring.v1.cluster_pb2 import Loss, MasterMessage, Relayed, SlaveMessage
from stepring.v1.worker_pb2 import Reply


class MasterLink:
    """With no link all is dropped: a master learns of the workers anew when this node joins."""

    def __init__(self) -> None:
        self.link: Link[SlaveMessage, MasterMessage] | None = None

    def lane(self, mesh: int, name: str) -> "_RelayedLane":
        return _RelayedLane(self, mesh, name)

    def lose_rank(self, rank: int, message: str) -> None:
        if self.link:
            self.link.beat()
            self.link.send(SlaveMessage(loss=Loss(rank=rank, message=message)))


@dataclass(frozen=True)
class _RelayedLane:
    master: MasterLink
    mesh: int
    name: str

    def deliver(self, rank: int, reply: Reply) -> None:
        if link := self.master.link:
            if reply.HasField("health"):
                link.beat()  # so that the master's status never lags behind its state
            body = reply.SerializeToString()
            relayed = Relayed(mesh=self.mesh, lane=self.name, rank=rank, body=body)
            link.send(SlaveMessage(reply=relayed))
