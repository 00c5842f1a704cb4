"""A cloud's master. An edge holds each of its DP groups as a scheduler would, and sends passes."""

import asyncio
import time
from functools import partial

import grpc

from executor.cluster.link import Link, LinkLost
from executor.dispatch.dp_group import DpGroup
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.errors import StreamEnd
from executor.layerwise.compatibility import terms_of
from executor.lifecycle import Lifecycle
from executor.node.base import Node
from executor.node.master import Master
from executor.recovery.supervisor import Supervisor
from executor.server.status_codes import Context, abort, loaded, master_of, until_it_ends
from executor.server.step_stream import DRAINED_AFTER_IDLE
from executor.tasks import background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import Claim, CloudMessage, EdgeMessage, Terms
from stepring.v1.layerwise_pb2_grpc import LayerwiseServicer
from stepring.v1.worker_pb2 import Call, Reply

LAYERWISE = "stepring.v1.Layerwise"

Downlink = Link[CloudMessage, EdgeMessage]


class CloudSupervisor(Supervisor):
    def grow(self, blocks: int) -> None:
        """Makes the KV cache anew. Passes that are sent later find it done, being on one lane."""
        self._kv.device_blocks = blocks
        for mesh in self.meshes:
            call = Call(allocate=self._kv)
            mesh.steps.send(
                call, self._settings.load_timeout, partial(_fault_if_failed, mesh, call)
            )


class Cloud(Master):
    supervisor_type = CloudSupervisor
    _supervisor: CloudSupervisor
    _terms: Terms | None = None  # from the first edge on

    async def serve_edge(self, context: Context, info: pb.Info) -> None:
        """Ends by raising StreamEnd, or by being cancelled when the edge goes away."""
        self._terms = terms = self._terms or terms_of(self._plan, self.membership.weights, info.kv)
        link: Downlink = Link(context, self._heartbeat, 2 * self.settings.keepalive)
        try:
            await context.write(CloudMessage(terms=terms))
            group = self._grant((await link.read()).claim, terms, info.kv)
            peer = context.peer()
            with group.lease("an edge" if peer == "unix:" else f"the edge at {peer}"):
                await _Tenancy(group, link, self.lifecycle, info.limits.max_steps_in_flight).run()
        except LinkLost as lost:
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"this edge {lost}") from None

    def _heartbeat(self) -> CloudMessage:
        is_holding = any(group.mesh.batcher.holds for group in self.groups)
        return CloudMessage(holding=True) if is_holding else CloudMessage()

    def _grant(self, claim: Claim, terms: Terms, kv: pb.KvInfo) -> DpGroup:
        if claim.dp_group >= len(self.groups) or claim.device_blocks > terms.most_blocks:
            message = f"it has {len(self.groups)} DP groups of at most {terms.most_blocks} blocks"
            raise StreamEnd(grpc.StatusCode.INVALID_ARGUMENT, message)
        must_grow = claim.device_blocks > kv.device_blocks
        for group in self.groups if must_grow else [self.groups[claim.dp_group]]:
            if group.state != pb.STATE_READY:
                raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"it is {self.lifecycle}")
            if group.holder:
                message = f"its DP group {group.number} is held by {group.holder}"
                raise StreamEnd(grpc.StatusCode.ALREADY_EXISTS, message)
        if must_grow:
            kv.device_blocks = claim.device_blocks
            self._supervisor.grow(claim.device_blocks)
        return self.groups[claim.dp_group]


class _Tenancy:
    """Lasts as long as the epoch that the edge's lease began."""

    def __init__(self, group: DpGroup, link: Downlink, lifecycle: Lifecycle, window: int) -> None:
        self._group = group
        self._link = link
        self._lifecycle = lifecycle
        self._window = window
        self._step = pb.RunRequest(epoch=group.epoch, step=pb.Step())  # what a pass counts as
        self._answered_at = 0.0

    async def run(self) -> None:
        async with background_tasks() as spawn:
            spawn(self._end_with_the_epoch())
            spawn(self._end_with_the_daemon())
            await self._link.run(self._hear)

    def _hear(self, message: EdgeMessage) -> None:
        if not message.HasField("forward"):
            return
        if self._group.in_flight > self._window:
            raise StreamEnd(grpc.StatusCode.INVALID_ARGUMENT, "too many passes are unanswered")
        try:
            answer = self._group.submit(self._step, message.forward.SerializeToString())
        except CallError as error:
            self._link.send(CloudMessage(refusal=str(error)))
        else:
            answer.add_done_callback(self._answer)

    def _answer(self, done: asyncio.Future[Reply]) -> None:
        self._answered_at = time.monotonic()
        try:
            self._link.send(CloudMessage.FromString(done.result().run))
        except CallError as error:
            self._link.send(CloudMessage(refusal=str(error)))

    async def _end_with_the_epoch(self) -> None:
        async for _ in self._lifecycle.events():
            if self._group.epoch != self._step.epoch:
                await self._dismiss()

    async def _end_with_the_daemon(self) -> None:
        await self._lifecycle.stopping()
        self._answered_at = time.monotonic()
        while not self._lifecycle.over.is_set() and (  # noqa: ASYNC110
            self._group.in_flight or time.monotonic() < self._answered_at + DRAINED_AFTER_IDLE
        ):
            await asyncio.sleep(DRAINED_AFTER_IDLE / 10)
        await self._dismiss()

    async def _dismiss(self) -> None:
        """An edge hangs up on hearing why, which ends this wait."""
        why = f"it is {self._lifecycle}"
        self._link.send(CloudMessage(refusal=why))
        await asyncio.sleep(DRAINED_AFTER_IDLE)
        raise StreamEnd(grpc.StatusCode.UNAVAILABLE, why)


class LayerwiseService(LayerwiseServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def Pair(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        cloud = await master_of(self._node, context)
        if not isinstance(cloud, Cloud):
            message = f"its role is {cloud.settings.role}; start it with --role cloud"
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
        *_, info = await loaded(cloud, context)
        await until_it_ends(cloud.serve_edge(context, info), context)


def _fault_if_failed(mesh: Mesh, call: Call, result: Outcomes | CallError) -> None:
    if isinstance(result, CallError):
        mesh.on_step_error(result, call)
