"""A cloud's master. An edge holds each of its DP groups as a scheduler would, and sends passes."""

import asyncio
import time

import grpc

from executor.dispatch.dp_group import DRAINED_AFTER_IDLE, DpGroup
from executor.dispatch.lane import CallError
from executor.errors import StreamEnd
from executor.layerwise.compatibility import terms_of
from executor.lifecycle import Lifecycle
from executor.node.master import Instance, Master
from executor.tasks import background_tasks
from executor.transport.link import Link, LinkLost, Wire
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import Claim, CloudMessage, EdgeMessage, Terms
from stepring.v1.worker_pb2 import Reply

Downlink = Link[CloudMessage, EdgeMessage]


class Cloud(Master):
    _terms: Terms | None = None  # from the first edge on

    async def serve_edge(self, wire: Wire, peer: str, instance: Instance) -> None:
        """Ends by raising StreamEnd, or by being cancelled when the edge goes away."""
        info = instance.info
        self._terms = terms = self._terms or terms_of(instance.plan, self.files.identity, info.kv)
        link: Downlink = Link(wire, self._heartbeat, 2 * self.settings.keepalive)
        try:
            await wire.write(CloudMessage(terms=terms))
            group = self._grant((await link.read()).claim, terms, instance)
            with group.lease("an edge" if peer == "unix:" else f"the edge at {peer}"):
                await _EdgeStream(
                    group, link, self.lifecycle, info.limits.max_steps_in_flight
                ).run()
        except LinkLost as lost:
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"this edge {lost}") from None

    def _heartbeat(self) -> CloudMessage:
        is_holding = any(group.mesh.batcher.holds for group in self.groups)
        return CloudMessage(holding=True) if is_holding else CloudMessage()

    def _grant(self, claim: Claim, terms: Terms, instance: Instance) -> DpGroup:
        kv = instance.info.kv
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
            instance.rebuilder.grow_kv(claim.device_blocks)
        return self.groups[claim.dp_group]


class _EdgeStream:
    """Lasts as long as the epoch that the edge's lease began."""

    def __init__(self, group: DpGroup, link: Downlink, lifecycle: Lifecycle, window: int) -> None:
        self._group = group
        self._link = link
        self._lifecycle = lifecycle
        self._window = window
        self._step = pb.RunRequest(epoch=group.epoch, step=pb.Step())  # what a pass counts as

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
        self._group.answered_at = time.monotonic()
        try:
            self._link.send(CloudMessage.FromString(done.result().run))
        except CallError as error:
            self._link.send(CloudMessage(refusal=str(error)))

    async def _end_with_the_epoch(self) -> None:
        async for _ in self._lifecycle.events():
            if self._group.epoch != self._step.epoch:
                await self._dismiss()

    async def _end_with_the_daemon(self) -> None:
        await self._group.drained()
        await self._dismiss()

    async def _dismiss(self) -> None:
        """An edge hangs up on hearing why, which ends this wait."""
        why = f"it is {self._lifecycle}"
        self._link.send(CloudMessage(refusal=why))
        await asyncio.sleep(DRAINED_AFTER_IDLE)
        raise StreamEnd(grpc.StatusCode.UNAVAILABLE, why)
