"""The KvTransfer service for schedulers, and KvPeer for decode daemons."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from executor.dispatch.block_leases import invalid
from executor.dispatch.lane import CallError
from executor.node.base import Node
from executor.node.master import Master
from executor.server.status_codes import Context, abort, abort_with, loaded
from stepring.v1 import peer_pb2, peer_pb2_grpc, transfer_pb2_grpc
from stepring.v1 import transfer_pb2 as pb
from stepring.v1.executor_pb2 import LinkStatus

KV_TRANSFER = "stepring.v1.KvTransfer"


class _Service:
    def __init__(self, node: Node) -> None:
        self._node = node

    @asynccontextmanager
    async def _asking(self, context: Context) -> AsyncIterator[Master]:
        master, *_ = await loaded(self._node, context)
        try:
            yield master
        except CallError as error:
            await abort_with(context, error)


class KvTransferService(_Service, transfer_pb2_grpc.KvTransferServicer):
    async def SetRole(self, request: pb.SetRoleRequest, context: Context) -> pb.SetRoleResponse:
        async with self._asking(context) as master:
            master.roles.set_role(request.role)
        return pb.SetRoleResponse()

    async def Link(self, request: pb.LinkRequest, context: Context) -> LinkStatus:
        async with self._asking(context) as master:
            return master.roles.decode.link(request.peer)

    async def Unlink(self, request: pb.UnlinkRequest, context: Context) -> pb.UnlinkResponse:
        async with self._asking(context) as master:
            master.roles.decode.unlink(request.peer)
        return pb.UnlinkResponse()

    async def ListLinks(
        self, request: pb.ListLinksRequest, context: Context
    ) -> pb.ListLinksResponse:
        async with self._asking(context) as master:
            return pb.ListLinksResponse(
                links=[k.status for k in master.roles.decode.links.values()]
            )

    async def Pull(self, request: pb.PullRequest, context: Context) -> pb.PullResponse:
        async with self._asking(context) as master:
            return pb.PullResponse(results=await master.roles.decode.pull(request))

    async def WatchLeases(
        self, request: pb.WatchLeasesRequest, context: Context
    ) -> AsyncIterator[pb.LeaseEvent]:
        async with self._asking(context) as master:
            if request.dp_group >= len(master.groups):
                raise invalid("dp_group", f"is out of range: there are {len(master.groups)}")
            group = master.groups[request.dp_group]
        if group.holder and request.epoch == group.epoch:
            async for event in group.leases.events():
                yield event
        await abort(context, grpc.StatusCode.ABORTED, "the epoch is over, and so are its leases")

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        async with self._asking(context) as master:
            for handle in request.handles:
                master.roles.prefill.end(handle, pb.LEASE_END_RELEASED)
        return pb.ReleaseResponse()


class KvPeerService(_Service, peer_pb2_grpc.KvPeerServicer):
    async def Describe(
        self, request: peer_pb2.DescribeRequest, context: Context
    ) -> peer_pb2.Description:
        async with self._asking(context) as master:
            return await master.roles.prefill.describe()

    async def Claim(self, request: peer_pb2.ClaimRequest, context: Context) -> peer_pb2.Description:
        async with self._asking(context) as master:
            return await master.roles.prefill.claim(request)

    async def Settle(
        self, request: peer_pb2.SettleRequest, context: Context
    ) -> peer_pb2.SettleResponse:
        async with self._asking(context) as master:
            master.roles.prefill.end(request.handle, pb.LEASE_END_PULLED)
        return peer_pb2.SettleResponse()


def add_transfer_services(server: grpc.aio.Server, node: Node) -> None:
    transfer_pb2_grpc.add_KvTransferServicer_to_server(KvTransferService(node), server)
    peer_pb2_grpc.add_KvPeerServicer_to_server(KvPeerService(node), server)
