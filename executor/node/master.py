"""Node 0, and so also a daemon that runs alone: it owns the meshes and serves the schedulers."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from executor import preflight
from executor.cluster.membership import Membership
from executor.config.settings import Settings
from executor.dispatch.dp_group import DpGroup
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.lifecycle import Lifecycle
from executor.lora import Adapters
from executor.node.base import Node
from executor.plan import Plan, make_info
from executor.profiling import Profiling
from executor.recovery import startup
from executor.recovery.commands import Commands
from executor.recovery.rebuild import Rebuilder
from executor.recovery.supervisor import Supervisor
from executor.tasks import Spawn, background_tasks
from executor.transfer.roles import Roles
from executor.transport.outlets import LANES, LocalOutlets
from executor.weights_update import WeightsUpdates
from stepring.identity.parts import fingerprint
from stepring.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class Instance:
    """What the services work on. It is there once every rank has loaded the model."""

    plan: Plan
    info: pb.Info
    groups: Sequence[DpGroup]
    rebuilder: Rebuilder
    supervisor: Supervisor
    commands: Commands
    adapters: Adapters
    profiling: Profiling
    roles: Roles
    updates: WeightsUpdates


class Master(Node):
    # An edge has its own.
    mesh_type: type[Mesh] = Mesh
    rebuilder_type: type[Rebuilder] = Rebuilder

    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        super().__init__(settings, lifecycle)
        self.membership = Membership(settings, lifecycle, self.files)
        self.meshes = Meshes()
        self.groups: list[DpGroup] = []
        self.instance: Instance | None = None
        self._info = pb.Info()

    async def drain(self) -> None:
        """Waits until the schedulers have left, time is up or a second signal comes."""
        over = self.lifecycle.over
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.drain_timeout), background_tasks() as spawn:
                spawn(self._end_when_vacant())
                if self.instance and self.instance.supervisor.can_serve:
                    await over.wait()
        over.set()
        self.meshes.end_epochs(f"the daemon is {self.lifecycle}")
        await self.membership.dismiss()

    def status(self) -> pb.Status:
        status = super().status()
        status.groups.extend(group.status() for group in self.groups)
        status.epoch = sum(group.epoch.number for group in self.groups)
        self.membership.add_to(status)
        for worker in status.workers:
            times = self.meshes.of_rank(worker.rank).batcher.times
            worker.busy_seconds = times[worker.rank].steps.sum
        if instance := self.instance:
            status.info.CopyFrom(instance.info)
            status.incidents.extend(instance.supervisor.incidents)
            instance.roles.add_to(status)
            status.weights.CopyFrom(instance.updates.status)
        return status

    def _route(self, plan: Plan, outlets: Mapping[int, LocalOutlets]) -> Meshes:
        def make(index: int, ranks: Sequence[int]) -> Mesh:
            rank_infos = [plan.topology.rank_infos[rank] for rank in ranks]
            by_lane = {
                lane: [
                    self.membership.outlet(node, index, lane) if node else outlets[index].of(lane)
                    for node in sorted({each.node for each in rank_infos})
                ]
                for lane in LANES
            }
            return self.mesh_type(index, rank_infos, by_lane, self.settings, self._info)

        self._info = make_info(plan)
        self.meshes = Meshes(make(*each) for each in enumerate(plan.topology.meshes))
        self.membership.expect(plan, self.meshes)
        return self.meshes

    async def _work(self, plan: Plan, outlets: Mapping[int, LocalOutlets], spawn: Spawn) -> None:
        settings, lifecycle, meshes, info = self.settings, self.lifecycle, self.meshes, self._info
        self.groups = groups = [
            DpGroup(number, mesh, lifecycle, spawn) for mesh in meshes for number in mesh.dp_groups
        ]
        await preflight.fetch_weights(plan, lifecycle.progress)
        self.files.open(plan.model, plan.spec)
        spawn(self.files.identify())
        sampling = spawn(self.files.sample())
        adapters = Adapters(plan, meshes, info, spawn)
        rebuilder = self.rebuilder_type(plan, lifecycle, meshes, self.membership, adapters, spawn)
        supervisor = Supervisor(rebuilder, spawn)
        info.kv.CopyFrom(await startup.start(rebuilder, supervisor))
        info.model.weights_fingerprint = fingerprint(await self.files.identified())
        info.model.first_weights_fingerprint = info.model.weights_fingerprint
        info.model.sampled_fingerprint = await sampling
        info.model.identity_parts.update(self.files.identity)
        info.files_stamp = self.files.first_stamp
        roles = Roles(plan, groups, info, self.membership, spawn)
        commands = Commands(supervisor, roles, lifecycle, settings, spawn)
        profiling = Profiling(meshes, lifecycle, settings, spawn)
        updates = WeightsUpdates(rebuilder, self.weights, groups, roles, info)
        self.instance = Instance(
            plan, info, groups, rebuilder, supervisor, commands, adapters, profiling, roles, updates
        )
        supervisor.announce()
        await asyncio.Future()

    async def _end_when_vacant(self) -> None:
        for group in self.groups:
            await group.vacant.wait()
        self.lifecycle.over.set()
