"""The master's side of the cluster: who may join, who has, and the link to each."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import grpc

from executor.cluster.compatibility import disagreement, facts_of
from executor.config.settings import Settings
from executor.dispatch.lane import CallError
from executor.dispatch.meshes import Meshes
from executor.errors import Fault, StreamEnd
from executor.event_log import Change
from executor.lifecycle import Lifecycle, describe
from executor.logs import log
from executor.model.files import ModelFiles
from executor.plan import Plan
from executor.tasks import background_tasks
from executor.transport.link import Link, LinkLost, Wire
from executor.transport.outlets import Outlet, SlaveOutlets
from stepring.identity.parts import WEIGHTS, differences
from stepring.v1 import executor_pb2 as pb
from stepring.v1.cluster_pb2 import Hello, MasterMessage, SlaveMessage
from stepring.v1.worker_pb2 import Reply, Weights

DISMISS_TIMEOUT = 2.0


@dataclass
class _Member(SlaveOutlets):
    hello: Hello = field(default_factory=Hello)
    status: pb.Status = field(default_factory=pb.Status)
    absence: str = "has not called"
    has_same_model: bool = False


class Membership:
    def __init__(self, settings: Settings, lifecycle: Lifecycle, files: ModelFiles) -> None:
        self.files = files  # the master's
        self.departures = 0
        # Then a slave may start with any, since a rebuild has it follow the update.
        self.has_new_weights = False
        self._settings = settings
        self._lifecycle = lifecycle
        self._meshes = Meshes()
        self._facts: dict[str, str] = {}
        self._members = {node: _Member() for node in range(1, settings.nodes)}
        self._changed = Change()

    def expect(self, plan: Plan, meshes: Meshes) -> None:
        """Until then, every slave is told to try again."""
        self._facts, self._meshes = facts_of(plan), meshes

    def outlet(self, node: int, mesh: int, lane: str) -> Outlet:
        return self._members[node].of(mesh, lane)

    def ip_of(self, nodes: list[int]) -> str:
        """Where the first of these nodes can be reached by the others."""
        if nodes[0]:
            return self._members[nodes[0]].hello.slave_ip
        return self._members[nodes[-1]].hello.master_ip if nodes[-1] else ""

    async def absences(self, nodes: Iterable[int]) -> AsyncIterator[str]:
        """Says which of them are missing, anew at each change, and ends when all have joined."""
        members, timeout = [n for n in nodes if n], self._settings.load_timeout
        deadline = asyncio.get_running_loop().time() + timeout
        while missing := self._missing(members):
            yield f"waiting for {missing}"
            try:
                async with asyncio.timeout_at(deadline):
                    await self._changed.wait()
            except TimeoutError:
                raise Fault(f"waited {timeout:g} s for {missing}; raise --load-timeout") from None

    async def first_weights(self) -> Weights:
        """Only a slave that an earlier master has updated needs their hash, which takes a while."""
        if any(member.hello.updated_weights for member in self._members.values()):
            return Weights(hash=(await self.files.identified())[WEIGHTS])
        return Weights()

    async def compared(self, nodes: Iterable[int]) -> None:
        """Until each of them has been found to have the master's model, or has left."""
        members = [self._members[node] for node in nodes if node]
        try:
            async with asyncio.timeout(self._settings.load_timeout):
                while any(member.link and not member.has_same_model for member in members):
                    await self._changed.wait()
        except TimeoutError:
            message = "the nodes have not hashed their weights in time"
            raise CallError(pb.CODE_DEADLINE_EXCEEDED, message) from None

    def add_to(self, status: pb.Status) -> None:
        for node, member in self._members.items():
            own = next(iter(member.status.nodes), pb.NodeStatus())
            detail = own.detail if member.link else member.absence
            change = own.model_change if member.link else ""
            status.nodes.add(
                node=node, host=own.host, pid=own.pid, detail=detail, model_change=change
            )
            for worker in member.status.workers:
                status.workers.append(worker)
                if not member.link:
                    status.workers[-1].state = pb.WORKER_STATE_DEAD

    async def dismiss(self) -> None:
        """After a fault the slaves stay instead, with their weights, for the next master."""
        if self._lifecycle.exit_code:
            return
        for member in self._members.values():
            if member.link:
                member.link.send(MasterMessage(shutdown=self._lifecycle.now.detail))
        with suppress(TimeoutError):
            async with asyncio.timeout(DISMISS_TIMEOUT):
                while any(member.link for member in self._members.values()):
                    await self._changed.wait()

    async def serve(self, wire: Wire) -> None:
        """One slave's stream. Ends by raising StreamEnd, or by being cancelled."""
        link: Link[MasterMessage, SlaveMessage] = Link(
            wire, lambda: MasterMessage(heartbeat=self._lifecycle.now), 2 * self._settings.keepalive
        )
        try:
            hello = (await link.read()).hello
            await self._keep(self._admit(hello), hello, link)
        except LinkLost as lost:
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"this node {lost}") from None

    def _admit(self, hello: Hello) -> _Member:
        busy = StreamEnd(grpc.StatusCode.UNAVAILABLE, f"it is {self._lifecycle}")
        if not self._facts or self._lifecycle.is_stopping:
            raise busy
        member = self._members.get(hello.node)
        self._overlook_weights(hello)
        why = disagreement(self._facts, self.files.identity, self._settings.model, hello)
        if why or not member:
            why = why or f"there is no slave {hello.node}"
            log.error(f"refused node {hello.node}: {why}")
            if member and not member.link:
                self._note(member, f"was refused: {why}")
            raise StreamEnd(grpc.StatusCode.FAILED_PRECONDITION, why)
        if member.link:
            message = f"it has a node {hello.node} already, on {member.status.nodes[0].host}"
            raise StreamEnd(grpc.StatusCode.ALREADY_EXISTS, message)
        if not hello.has_weights:
            self._note(member, f"is {describe(pb.Event(state=hello.status.state))}")
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, "the weights are not here yet")
        if not self.files.is_open:
            raise busy
        if self._lifecycle.state != pb.STATE_STARTING:
            self._require_same_memory(member, hello)
        return member

    def _require_same_memory(self, member: _Member, hello: Hello) -> None:
        """Schedulers were promised a number of blocks. It waits, so nodes can restart in turn."""
        if changes := differences(member.hello.memory, "its last start", hello.memory, "this one"):
            why = f"has other memory settings ({changes}), and so needs the master restarted"
            self._note(member, why)
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"this node {why}")

    async def _keep(
        self, member: _Member, hello: Hello, link: Link[MasterMessage, SlaveMessage]
    ) -> None:
        member.link, member.hello, member.status = link, hello, hello.status
        member.has_same_model = False
        log.info("a node joined", node=hello.node, ip=hello.slave_ip)
        living = {each.rank for each in hello.status.workers if each.state != pb.WORKER_STATE_DEAD}
        self._meshes.regain_node(hello.node, living)
        self._note(member, "")
        try:
            async with background_tasks() as spawn:
                spawn(self._pass_on_states(link))
                spawn(self._compare(member))
                await link.run(partial(self._hear, member))
        except LinkLost as lost:
            member.absence = str(lost)
            raise
        finally:
            member.link = None
            self.departures += 1
            self._note(member, member.absence or link.ending)
            if not self._lifecycle.over.is_set():
                self._meshes.lose_node(hello.node, f"node {hello.node} {member.absence}")

    async def _compare(self, member: _Member) -> None:
        """One that differs calls again, with its identity in the Hello, and is refused by name."""
        ours = await self.files.identified()
        while not member.hello.identity.parts:
            await self._changed.wait()
        self._overlook_weights(member.hello)
        if ours != dict(member.hello.identity.parts):
            raise LinkLost("has another model")
        member.has_same_model = True
        self._changed.notify()

    def _overlook_weights(self, hello: Hello) -> None:
        ours = self.files.identity.get(WEIGHTS)
        if (
            ours
            and hello.identity.parts
            and (self.has_new_weights or ours == hello.updated_weights)
        ):
            hello.identity.parts[WEIGHTS] = ours

    def _hear(self, member: _Member, message: SlaveMessage) -> None:
        if message.HasField("reply"):
            reply = message.reply
            self._meshes.lane(reply.mesh, reply.lane).deliver(
                reply.rank, Reply.FromString(reply.body)
            )
        elif message.HasField("loss"):
            self._meshes.lose_rank(message.loss.rank, message.loss.message)
        elif message.HasField("heartbeat"):
            member.status = message.heartbeat
        elif message.HasField("identity"):
            member.hello.identity.CopyFrom(message.identity)
            self._changed.notify()

    async def _pass_on_states(self, link: Link[MasterMessage, SlaveMessage]) -> None:
        async for _ in self._lifecycle.events():
            link.beat()

    def _missing(self, nodes: list[int]) -> str:
        members = [(node, self._members[node]) for node in nodes]
        return " and ".join(f"node {n}, which {m.absence}" for n, m in members if not m.link)

    def _note(self, member: _Member, absence: str) -> None:
        member.absence = absence
        self._changed.notify()
