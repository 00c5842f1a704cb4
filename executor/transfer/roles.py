"""An instance's two sides, of which its role decides which one may be used."""

from collections.abc import Sequence

from executor.cluster.membership import Membership
from executor.dispatch.block_leases import invalid
from executor.dispatch.dp_group import DpGroup
from executor.dispatch.lane import CallError
from executor.logs import log
from executor.plan import Plan
from executor.tasks import Spawn
from executor.transfer.compatibility import facts_of
from executor.transfer.decode import Decode
from executor.transfer.prefill import Prefill
from stepring.identity.parts import Parts
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Hosts

ROLES = (pb.ROLE_STANDARD, pb.ROLE_PREFILL, pb.ROLE_DECODE)


class Roles:
    def __init__(
        self,
        plan: Plan,
        groups: Sequence[DpGroup],
        info: pb.Info,
        membership: Membership,
        spawn: Spawn,
    ) -> None:
        self._groups = groups
        self._info = info
        self._membership = membership
        self._own_host = plan.settings.address.host or "127.0.0.1"
        self._facts = facts = facts_of(plan, membership.files.identity)
        self.prefill = Prefill(groups, info, facts, self._hosts)
        self.decode = Decode(groups, info, facts, self._hosts, plan.settings, spawn)

    def set_role(self, role: pb.Role.ValueType) -> None:
        if role not in ROLES:
            raise invalid("role", "must be standard, prefill or decode")
        if self._info.role not in ROLES:
            message = "a layerwise edge or cloud has only some layers, and keeps its role"
            raise CallError(pb.CODE_FAILED_PRECONDITION, message)
        if role == self._info.role:
            return
        for group in self._groups:
            if group.holder:
                message = f"not drained: DP group {group.number} is held by {group.holder}"
                raise CallError(pb.CODE_FAILED_PRECONDITION, message)
        for peer in list(self.decode.links):
            self.decode.unlink(peer)
        self._info.role = role
        log.info("changed role", role=pb.Role.Name(role).removeprefix("ROLE_").lower())

    def change_identity(self, identity: Parts) -> None:
        """Links compare it at each check and at each pull."""
        self._facts.update(identity)

    def clear(self) -> None:
        self.decode.clear()
        for group in self._groups:
            group.leases.release_all()

    def add_to(self, status: pb.Status) -> None:
        status.kv_transfer.CopyFrom(self.decode.totals)
        status.links.extend(link.status for link in self.decode.links.values())

    def _hosts(self, group: DpGroup) -> Hosts:
        """The master's ranks use its own address, and a slave's the one that it calls from."""
        return Hosts(
            by_rank=[
                self._membership.ip_of([rank_info.node]) if rank_info.node else self._own_host
                for rank_info in group.mesh.rank_infos
            ]
        )
