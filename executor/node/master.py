"""Node 0, and so also a daemon that runs alone: it owns the meshes and serves the schedulers."""

import asyncio
from contextlib import suppress

from executor import preflight
from executor.cluster.membership import Membership
from executor.config.settings import Settings
from executor.dispatch.block_leases import BlockLeases
from executor.dispatch.dp_group import DpGroup
from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.lifecycle import Lifecycle
from executor.lora import Adapters
from executor.model.config import Model
from executor.node.base import Node
from executor.plan import Plan, make_info
from executor.pool.process_control import ProcessControl
from executor.profiling import Profiling
from executor.recovery.commands import Commands
from executor.recovery.supervisor import Supervisor
from executor.tasks import Spawn, background_tasks
from executor.transfer.roles import Roles
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Reply


class Master(Node):
    # An edge and a cloud have their own.
    mesh_type: type[Mesh] = Mesh
    supervisor_type: type[Supervisor] = Supervisor
    # From `work` on.
    _plan: Plan
    _keeper: ProcessControl
    _supervisor: Supervisor
    commands: Commands
    profiling: Profiling
    adapters: Adapters
    sides: Roles  # once it has loaded

    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        super().__init__(settings, lifecycle)
        self.membership = Membership(settings, lifecycle, self)
        self.groups: list[DpGroup] = []
        self.loaded: tuple[Model, pb.Info] | None = None
        self._meshes: list[Mesh] = []

    async def work(self, plan: Plan, keeper: ProcessControl, spawn: Spawn) -> None:
        self._plan, self._keeper = plan, keeper
        info = pb.Info()  # filled in once it has loaded
        for index, ranks in enumerate(plan.topology.meshes):
            rank_infos = [plan.topology.rank_infos[rank] for rank in ranks]
            timeout = self.settings.step_timeout
            mesh = self.mesh_type(index, rank_infos, timeout, self._post, self._on_fault)
            self._meshes.append(mesh)
            holding = asyncio.Lock()
            for place, number in enumerate(mesh.dp_groups):
                leases = BlockLeases(mesh, place, info, self.settings.kv_lease_timeout)
                self.groups.append(DpGroup(number, mesh, leases, self.lifecycle, holding, spawn))
        self._supervisor = self.supervisor_type(
            plan, self.lifecycle, self._meshes, self.membership, spawn, self._pause_after
        )
        self.adapters = self._supervisor.adapters
        self.commands = Commands(self._supervisor, self.lifecycle, self.settings, spawn)
        self.profiling = Profiling(self._meshes, self.lifecycle, self.settings, spawn)

        self.membership.expect(plan)
        self.membership.weights = await preflight.fetch_weights(plan, self.progress)
        info.CopyFrom(make_info(plan, await self._supervisor.start()))
        info.model.weights_fingerprint = self.membership.weights
        self.roles = Roles(plan, self.groups, info, self.membership, spawn)
        self.commands.clear_transfers = self.roles.clear
        self.loaded = plan.model, info
        self.adapters.info = self.loaded[1]
        self._supervisor.announce()
        await asyncio.Future()

    async def drain(self) -> None:
        """Waits until the schedulers have left, time is up or a second signal comes."""
        over = self.lifecycle.over
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout), background_tasks() as spawn:
                spawn(self._end_when_vacant())
                if self.loaded and self._supervisor.can_serve:
                    await over.wait()
        over.set()
        for mesh in self._meshes:
            mesh.end_epochs(CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self.lifecycle}"))
        await self.membership.dismiss()

    def status(self) -> pb.Status:
        status = super().status()
        status.groups.extend(group.status() for group in self.groups)
        status.epoch = sum(group.epoch.number for group in self.groups)
        self.membership.add_to(status)
        for worker in status.workers:
            mesh = self._meshes[self._plan.topology.mesh_of(worker.rank)]
            worker.busy_seconds = mesh.batcher.times[worker.rank].steps.sum
        if self.loaded:
            status.info.CopyFrom(self.loaded[1])
            status.incidents.extend(self._supervisor.incidents)
            self.roles.add_to(status)
        return status

    def on_reply(self, mesh: int, lane: str, rank: int, reply: Reply) -> None:
        self._meshes[mesh].deliver(lane, rank, reply)

    def on_loss(self, rank: int, message: str) -> None:
        mesh = self._meshes[self._plan.topology.mesh_of(rank)]
        mesh.lose([rank], CallError(pb.CODE_UNAVAILABLE, message, [rank]))

    def on_node_joined(self, node: int, living: set[int]) -> None:
        for mesh in self._meshes:
            mesh.regain_node(node, living)

    def on_node_lost(self, node: int, message: str) -> None:
        for mesh in self._meshes:
            if node in mesh.nodes:
                mesh.lose_node(node, CallError(pb.CODE_UNAVAILABLE, message))

    def _post(self, mesh: Mesh, lane: str, call: bytes) -> None:
        for node in mesh.nodes:
            if node:
                self.membership.post(node, mesh.index, lane, call)
            else:
                self._keeper.post(mesh.index, lane, call)

    def _on_fault(self, mesh: Mesh, error: CallError, call: Call | None) -> None:
        self._supervisor.on_fault(mesh, error, call)

    def _pause_after(self, error: CallError) -> None:
        self.commands.pause_after(error)

    async def _end_when_vacant(self) -> None:
        for group in self.groups:
            await group.vacant.wait()
        self.lifecycle.over.set()
