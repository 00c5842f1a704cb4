"""The KvTransfer service for schedulers, and KvPeer for decode daemons."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from executor.dispatch.block_leases import invalid
from executor.dispatch.lane import CallError
from executor.node.master import Instance
from executor.server.service import Service
from executor.server.status_codes import Context, abort, abort_with
from stepring.v1 import peer_pb2, peer_pb2_grpc, transfer_pb2_grpc
from stepring.v1 import transfer_pb2 as pb
from stepring.v1.executor_pb2 import LinkStatus


class _TransferService(Service):
    @asynccontextmanager
    async def _asking(self, context: Context) -> AsyncIterator[Instance]:
        instance = await self._instance(context)
        try:
            yield instance
        except CallError as error:
            await abort_with(context, error)


class KvTransferService(_TransferService, transfer_pb2_grpc.KvTransferServicer):
    async def SetRole(self, request: pb.SetRoleRequest, context: Context) -> pb.SetRoleResponse:
        async with self._asking(context) as instance:
            instance.roles.set_role(request.role)
        return pb.SetRoleResponse()

    async def Link(self, request: pb.LinkRequest, context: Context) -> LinkStatus:
        async with self._asking(context) as instance:
            return instance.roles.decode.link(request.peer)

    async def Unlink(self, request: pb.UnlinkRequest, context: Context) -> pb.UnlinkResponse:
        async with self._asking(context) as instance:
            instance.roles.decode.unlink(request.peer)
        return pb.UnlinkResponse()

    async def ListLinks(
        self, request: pb.ListLinksRequest, context: Context
    ) -> pb.ListLinksResponse:
        async with self._asking(context) as instance:
            return pb.ListLinksResponse(
                links=[k.status for k in instance.roles.decode.links.values()]
            )

    async def Pull(self, request: pb.PullRequest, context: Context) -> pb.PullResponse:
        async with self._asking(context) as instance:
            return pb.PullResponse(results=await instance.roles.decode.pull(request))

    async def WatchLeases(
        self, request: pb.WatchLeasesRequest, context: Context
    ) -> AsyncIterator[pb.LeaseEvent]:
        async with self._asking(context) as instance:
            if request.dp_group >= len(instance.groups):
                raise invalid("dp_group", f"is out of range: there are {len(instance.groups)}")
            group = instance.groups[request.dp_group]
        if group.holder and request.epoch == group.epoch:
            async for event in group.leases.events():
                yield event
        await abort(context, grpc.StatusCode.ABORTED, "the epoch is over, and so are its leases")

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        async with self._asking(context) as instance:
            for handle in request.handles:
                instance.roles.prefill.end(handle, pb.LEASE_END_RELEASED)
        return pb.ReleaseResponse()


class KvPeerService(_TransferService, peer_pb2_grpc.KvPeerServicer):
    async def Describe(
        self, request: peer_pb2.DescribeRequest, context: Context
    ) -> peer_pb2.Description:
        async with self._asking(context) as instance:
            return await instance.roles.prefill.describe()

    async def Claim(self, request: peer_pb2.ClaimRequest, context: Context) -> peer_pb2.Description:
        async with self._asking(context) as instance:
            return await instance.roles.prefill.claim(request)

    async def Settle(
        self, request: peer_pb2.SettleRequest, context: Context
    ) -> peer_pb2.SettleResponse:
        async with self._asking(context) as instance:
            instance.roles.prefill.end(request.handle, pb.LEASE_END_PULLED)
        return peer_pb2.SettleResponse()
