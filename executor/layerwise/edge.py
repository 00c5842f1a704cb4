"""An edge's master. Its meshes are healthy only while each DP group holds one of the cloud's."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

import grpc

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.layerwise.compatibility import disagreement, shortage, terms_of
from executor.layerwise.relay import EdgeMesh, Uplink
from executor.logs import log
from executor.node.master import Master
from executor.recovery.supervisor import Supervisor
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


class EdgeSupervisor(Supervisor):
    _stub: Any  # from `start` on

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._cloud = f"the cloud at {self._settings.cloud}"
        self._promised: pb.KvInfo | None = None  # to schedulers, once it has started
        self._lost: dict[Mesh, CallError] = {}

    async def start(self) -> pb.KvInfo:
        settings = self._settings
        options = channel_options(settings.keepalive)
        channel = async_channel(settings.cloud or "", settings.tls, options)
        self._spawn(_keep_open(channel))
        self._stub = LayerwiseStub(channel)
        self._promised = await super().start()
        return self._promised

    async def _load(self, mesh: Mesh) -> list[pb.KvInfo]:
        """The cloud counts as more ranks, so the edge offers the blocks that both sides have."""
        own = await super()._load(mesh)
        terms = terms_of(self._plan, await self._membership.files.identified(), own[0])
        return own + await self._wait_for_cloud(cast(EdgeMesh, mesh), terms)

    def _mark_healthy(self, meshes: Sequence[Mesh]) -> None:
        super()._mark_healthy(meshes)
        for mesh in meshes:
            if error := self._lost.get(mesh):  # during the warm-up, when it was no fault yet
                asyncio.get_running_loop().call_soon(mesh.lose, [], error)

    async def _wait_for_cloud(self, mesh: EdgeMesh, own: Terms) -> list[pb.KvInfo]:
        # A recovery command has a caller who waits for its result.
        is_paused = self._lifecycle.state == pb.STATE_PAUSED
        timeout = self._settings.fault_grace if is_paused else self._settings.load_timeout
        said_at, deadline = 0.0, time.monotonic() + timeout
        while True:
            try:
                return await self._pair(mesh, own)
            except Incompatible as incompatible:
                why = str(incompatible)
                # Later, the schedulers' requests are worth waiting for the right cloud.
                if not self._promised:
                    message = f"cannot pair with {self._cloud}: {why}"
                    raise CallError(pb.CODE_UNAVAILABLE, message, [], Failure.KIND_CONFIG) from None
            except (LinkLost, grpc.RpcError) as error:
                why = _reason(error)
            if time.monotonic() > deadline:
                message = f"waited {timeout:g} s for {self._cloud}: {why}"
                raise CallError(pb.CODE_DEADLINE_EXCEEDED, message)
            if not is_paused and time.monotonic() > said_at + SAY_EVERY_SECONDS:
                said_at = time.monotonic()
                say = partial(self._say, mesh) if self._promised else self._lifecycle.progress
                say(f"waiting for {self._cloud}: {why}")
            await asyncio.sleep(REDIAL_SECONDS)

    async def _pair(self, mesh: EdgeMesh, own: Terms) -> list[pb.KvInfo]:
        """One try for all of the mesh's DP groups."""
        mesh.pairing.close()
        self._lost.pop(mesh, None)
        offers = []
        with ExitStack() as stack:
            for index, group in enumerate(mesh.dp_groups):
                call = self._stub.Pair()
                stack.callback(call.cancel)
                link: Uplink = Link(call, EdgeMessage, 2 * self._settings.keepalive)
                offers.append(await self._claim(call, link, group, own))
                mesh.uplinks[index] = link
                stack.callback(self._spawn(self._listen(mesh, index, link)).cancel)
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
        promised = self._promised or pb.KvInfo()
        if why := disagreement(own, terms) or shortage(promised, terms):
            raise Incompatible(why)
        claim = EdgeMessage(claim=Claim(dp_group=group, device_blocks=promised.device_blocks))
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
            self._lost[mesh] = error = CallError(pb.CODE_UNAVAILABLE, f"{self._cloud} {lost}")
            if not self._lifecycle.over.is_set():
                mesh.lose([], error)


class Edge(Master):
    mesh_type = EdgeMesh
    supervisor_type = EdgeSupervisor


def _reason(error: Exception) -> str:
    return explain(error) if isinstance(error, grpc.RpcError) else f"it {error}"


async def _keep_open(channel: grpc.aio.Channel) -> None:
    async with channel:
        await asyncio.Future()
