"""All of an instance's meshes: which one a rank or a node belongs to, and a job on each."""

import asyncio
from collections.abc import Awaitable, Callable

from executor.dispatch.lane import CallError, Lane, Outcomes
from executor.dispatch.mesh import Mesh
from stepring.v1 import executor_pb2 as pb


class Meshes(tuple[Mesh, ...]):
    @property
    def are_healthy(self) -> bool:
        return all(mesh.is_healthy for mesh in self)

    def of_rank(self, rank: int) -> Mesh:
        return next(mesh for mesh in self if rank in mesh.ranks)

    def lane(self, mesh: int, name: str) -> Lane:
        return self[mesh].lanes[name]

    def lose_rank(self, rank: int, message: str) -> None:
        self.of_rank(rank).lose([rank], CallError(pb.CODE_UNAVAILABLE, message, [rank]))

    def lose_node(self, node: int, message: str) -> None:
        for mesh in self:
            if node in mesh.nodes:
                mesh.lose_node(node, CallError(pb.CODE_UNAVAILABLE, message))

    def regain_node(self, node: int, living: set[int]) -> None:
        """`living` has the ranks whose workers are still there from before."""
        for mesh in self:
            mesh.regain_node(node, living)

    def end_epochs(self, why: str) -> None:
        for mesh in self:
            mesh.end_epochs(CallError(pb.CODE_UNAVAILABLE, why))

    async def on_each(self, job: Callable[[Mesh], Awaitable[Outcomes]]) -> Outcomes:
        """All at once. A job's CallError becomes the outcome of its mesh's ranks."""
        parts = await asyncio.gather(*(mesh.attempt(job) for mesh in self))
        return {rank: outcome for part in parts for rank, outcome in part.items()}
