"""What a prefill instance tells its peers: where its ranks are, and whether a lease holds."""

from collections.abc import Callable, Sequence

from executor.dispatch.block_leases import MAX_SECONDS, invalid, require_role
from executor.dispatch.dp_group import DpGroup, serving
from executor.dispatch.lane import CallError
from stepring.v1 import executor_pb2 as pb
from stepring.v1.peer_pb2 import ClaimRequest, Description, Offer
from stepring.v1.transfer_pb2 import LeaseEnd
from stepring.v1.worker_pb2 import Call, Hosts

OFFER_TIMEOUT = 30.0


class Prefill:
    def __init__(
        self,
        groups: Sequence[DpGroup],
        info: pb.Info,
        facts: dict[str, str],
        hosts: Callable[[DpGroup], Hosts],
    ) -> None:
        self._groups = groups
        self._info = info
        self._facts = facts
        self._hosts = hosts
        # Each with its epoch: a worker is never replaced within one.
        self._offers: dict[int, tuple[int, Offer]] = {}

    async def describe(self) -> Description:
        require_role(self._info, pb.ROLE_PREFILL, "be linked to")
        groups = serving(self._groups)
        return Description(facts=self._facts, offers=[await self._offer(g) for g in groups])

    async def claim(self, claim: ClaimRequest) -> Description:
        group = self._holder_of(claim.handle)
        export = group.leases.live[claim.handle].export
        if claim.adapter_digest != export.adapter_digest:
            theirs, ours = (d or "none" for d in (claim.adapter_digest, export.adapter_digest))
            message = f"the KV was computed with the adapter weights {ours}, not with {theirs}"
            raise CallError(pb.CODE_FAILED_PRECONDITION, message)
        if claim.tokens > export.tokens:
            raise invalid("end_token", f"{claim.tokens} is past the {export.tokens} exported")
        group.leases.keep(claim.handle, min(MAX_SECONDS, claim.seconds))
        return Description(facts=self._facts, offers=[await self._offer(group)])

    def end(self, handle: str, how: LeaseEnd.ValueType) -> None:
        for group in self._groups:
            group.leases.end(handle, how)

    def _holder_of(self, handle: str) -> DpGroup:
        for group in self._groups:
            if handle in group.leases.live:
                return group
        why = "it was made in an epoch that is over, or never"
        for group in self._groups:
            if fate := group.leases.fate_of(handle):
                why = (
                    "its lease has ended: " + LeaseEnd.Name(fate).removeprefix("LEASE_END_").lower()
                )
        raise CallError(pb.CODE_NOT_FOUND, f"the handle is stale: {why}")

    async def _offer(self, group: DpGroup) -> Offer:
        group.require_healthy()
        epoch = group.epoch.number
        if self._offers.get(group.number, (None,))[0] != epoch:
            replies = await group.mesh.transfer.call(Call(offer=self._hosts(group)), OFFER_TIMEOUT)
            sources = [
                reply.source
                for rank_info, reply in zip(group.mesh.rank_infos, replies, strict=True)
                if rank_info.dp_group == group.number
            ]
            self._offers[group.number] = epoch, Offer(sources=sources)
        return self._offers[group.number][1]
