"""An edge's master. Its meshes are healthy only while each DP group holds one of the cloud's."""

import asyncio
import time
from contextlib import ExitStack, suppress
from typing import Any, cast

import grpc

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.layerwise.compatibility import disagreement, shortage, terms_of
from executor.layerwise.relay import EdgeMesh, Uplink
from executor.logs import log
from executor.node.master import Master
from executor.recovery.rebuild import Rebuilder
from executor.recovery.states import announce
from executor.transport.link import REDIAL_SECONDS, Link, LinkLost, channel_options
from stepring.channel import async_channel
from stepring.errors import explain
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import Claim, CloudMessage, EdgeMessage, Terms
from stepring.v1.layerwise_pb2_grpc import LayerwiseStub
from stepring.v1.worker_pb2 import Failure

# A broken network gives another reason with every try, and each would be logged.
SAY_EVERY_SECONDS = 2.0


class Incompatible(Exception):
    """What answers is no cloud for this edge, and only a person can change that."""


class EdgeRebuilder(Rebuilder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self._settings
        self._cloud = f"the cloud at {settings.cloud}"
        options = channel_options(settings.keepalive)
        channel = async_channel(settings.cloud or "", settings.tls, options)
        self.spawn(_keep_open(channel))
        self._stub: Any = LayerwiseStub(channel)

    async def load(self, mesh: Mesh) -> list[pb.KvInfo]:
        """The cloud counts as more ranks, so the edge offers the blocks that both sides have."""
        own = await super().load(mesh)
        terms = terms_of(self.plan, await self.membership.files.identified(), own[0])
        return own + await self._wait_for_cloud(cast(EdgeMesh, mesh), terms)

    def _say(self, mesh: Mesh, detail: str) -> None:
        if self.kv.device_blocks:
            mesh.detail = detail
            announce(self.meshes, self.lifecycle, self._settings.model)
        else:
            self.lifecycle.progress(detail)

    async def _wait_for_cloud(self, mesh: EdgeMesh, own: Terms) -> list[pb.KvInfo]:
        # A recovery command has a caller who waits for its result.
        is_paused = self.lifecycle.state == pb.STATE_PAUSED
        timeout = self._settings.fault_grace if is_paused else self._settings.load_timeout
        said_at, deadline = 0.0, time.monotonic() + timeout
        while True:
            try:
                return await self._pair(mesh, own)
            except Incompatible as incompatible:
                why = str(incompatible)
                # Later, the schedulers' requests are worth waiting for the right cloud.
                if not self.kv.device_blocks:
                    message = f"cannot pair with {self._cloud}: {why}"
                    raise CallError(pb.CODE_UNAVAILABLE, message, [], Failure.KIND_CONFIG) from None
            except (LinkLost, grpc.RpcError) as error:
                why = _reason(error)
            if time.monotonic() > deadline:
                message = f"waited {timeout:g} s for {self._cloud}: {why}"
                raise CallError(pb.CODE_DEADLINE_EXCEEDED, message)
            if not is_paused and time.monotonic() > said_at + SAY_EVERY_SECONDS:
                said_at = time.monotonic()
                self._say(mesh, f"waiting for {self._cloud}: {why}")
            await asyncio.sleep(REDIAL_SECONDS)

    async def _pair(self, mesh: EdgeMesh, own: Terms) -> list[pb.KvInfo]:
        """One try for all of the mesh's DP groups."""
        mesh.pairing.close()
        mesh.cloud_lost = None
        offers = []
        with ExitStack() as stack:
            for index, group in enumerate(mesh.dp_groups):
                call = self._stub.Pair()
                stack.callback(call.cancel)
                link: Uplink = Link(call, EdgeMessage, 2 * self._settings.keepalive)
                offers.append(await self._claim(call, link, group, own))
                mesh.uplinks[index] = link
                stack.callback(self.spawn(self._listen(mesh, index, link)).cancel)
            mesh.pairing = stack.pop_all()
        log.info("paired with the cloud", dp_groups=mesh.dp_groups, blocks=offers[0].device_blocks)
        return offers

    async def _claim(self, call: Any, link: Uplink, group: int, own: Terms) -> pb.KvInfo:
        try:
            terms = (await link.read()).terms
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED):
                raise Incompatible(error.details()) from None
            raise
        if why := disagreement(own, terms) or shortage(self.kv, terms):
            raise Incompatible(why)
        claim = EdgeMessage(claim=Claim(dp_group=group, device_blocks=self.kv.device_blocks))
        # If it fails, the read says why.
        with suppress(grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
            await asyncio.wait_for(call.write(claim), 2 * self._settings.keepalive)
        await link.read()
        return terms.kv

    async def _listen(self, mesh: EdgeMesh, index: int, link: Uplink) -> None:
        def hear(message: CloudMessage) -> None:
            if message.HasField("refusal"):
                raise LinkLost(f"says: {message.refusal}")
            if message.holding:
                mesh.wait_longer()
            if message.HasField("hidden"):
                mesh.resume(index, message.hidden)

        try:
            await link.run(hear)
        except LinkLost as lost:
            mesh.cloud_lost = error = CallError(pb.CODE_UNAVAILABLE, f"{self._cloud} {lost}")
            if not self.lifecycle.over.is_set():
                mesh.lose([], error)


class Edge(Master):
    mesh_type = EdgeMesh
    rebuilder_type = EdgeRebuilder


def _reason(error: Exception) -> str:
    return explain(error) if isinstance(error, grpc.RpcError) else f"it {error}"


async def _keep_open(channel: grpc.aio.Channel) -> None:
    async with channel:
        await asyncio.Future()
