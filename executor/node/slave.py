"""A slave: it keeps its own workers, joins the master, and relays calls and replies."""

import asyncio
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from executor import preflight
from executor.address import Address
from executor.cluster.compatibility import facts_of, memory_of
from executor.cluster.master_link import MasterLink
from executor.config.settings import Settings
from executor.errors import ConfigError, Fault
from executor.lifecycle import Lifecycle, describe
from executor.node.base import Node
from executor.plan import Plan
from executor.tasks import Spawn
from executor.transport.link import REDIAL_SECONDS, Link, LinkLost, channel_options
from executor.transport.outlets import LocalOutlets
from stepring.channel import async_channel
from stepring.errors import explain
from stepring.v1 import executor_pb2 as pb
from stepring.v1.cluster_pb2 import Hello, Identity, MasterMessage, SlaveMessage
from stepring.v1.cluster_pb2_grpc import ClusterStub

LINGER_SECONDS = 1.0

Outlets = Mapping[int, LocalOutlets]


class Slave(Node):
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        super().__init__(settings, lifecycle)
        self._master = Address.parse(settings.master or "")
        self._uplink = MasterLink()
        self._facts: dict[str, str] = {}
        self._follows_drain = False

    async def drain(self) -> None:
        """Stays for as long as the master drains. Otherwise the master waits for its return."""
        over = self.lifecycle.over
        with suppress(TimeoutError):
            # Nodes are often stopped together, and the master's signal may be the later one.
            await asyncio.wait_for(over.wait(), LINGER_SECONDS if self._uplink.link else 0)
        if self._follows_drain:
            await over.wait()  # the master's drain and the link's silence both have deadlines
        over.set()

    def _route(self, plan: Plan, outlets: Outlets) -> MasterLink:
        return self._uplink

    async def _work(self, plan: Plan, outlets: Outlets, spawn: Spawn) -> None:
        self._facts = facts_of(plan)
        spawn(self._identify(plan))
        # One channel for all tries: a closed one goes on dialling until its calls are collected.
        options = channel_options(self.settings.keepalive)
        async with async_channel(str(self._master), self.settings.tls, options) as channel:
            await self._keep_joining(ClusterStub(channel), outlets)
        self.lifecycle.over.set()

    async def _keep_joining(self, stub: Any, outlets: Outlets) -> None:
        timeout, alone_since = self.settings.load_timeout, time.monotonic()
        while not self._follows_drain:
            had_weights = self.files.is_open
            why = await self._join(stub, outlets)
            if self._uplink.link or not had_weights:
                self._uplink.link, alone_since = None, time.monotonic()
            if time.monotonic() > alone_since + timeout:
                raise Fault(f"waited {timeout:g} s for the master at {self._master}: {why}")
            if had_weights:
                self._wait(f"waiting for the master at {self._master}: {why}")
            await asyncio.sleep(0 if self._follows_drain else REDIAL_SECONDS)

    async def _identify(self, plan: Plan) -> None:
        await preflight.fetch_weights(plan, self.lifecycle.progress)
        self.files.open(plan.model, plan.spec)
        await self.files.identify()
        self._send_identity()

    def _send_identity(self) -> None:
        if self._uplink.link and self.files.identity:
            self._uplink.link.send(SlaveMessage(identity=Identity(parts=self.files.identity)))

    async def _join(self, stub: Any, outlets: Outlets) -> str:
        """One try, and if it succeeds, the link's whole life. Returns why there is none now."""
        try:
            slave_ip, master_ip = await _route_to(self._master)
        except OSError as error:
            return error.strerror or str(error)
        call = stub.Join()
        silence = 2 * self.settings.keepalive
        link: Link[SlaveMessage, MasterMessage] = Link(call, self._heartbeat, silence)
        hello = Hello(
            node=self.settings.node_rank,
            facts=self._facts,
            memory=memory_of(self.settings),
            model=self.settings.model,
            has_weights=self.files.is_open,
            identity=Identity(parts=self.files.identity),
            updated_weights=self.weights.updated_hash,
            status=self.status(),
            slave_ip=slave_ip,
            master_ip=master_ip,
        )
        try:
            # If it fails, the read says why.
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await asyncio.wait_for(call.write(SlaveMessage(hello=hello)), silence)
            first = await link.read()
            self._uplink.link = link
            self._send_identity()
            self._report_losses_since(hello.status)
            self._hear(outlets, first)
            await link.run(partial(self._hear, outlets))
        except TimeoutError:
            return f"it has not answered in {silence:g} s"
        except LinkLost as lost:
            return f"it {lost}"
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise ConfigError(
                    f"the master at {self._master} refused this node: {error.details()}"
                ) from None
            return explain(error)
        finally:
            call.cancel()

    def _report_losses_since(self, then: pb.Status) -> None:
        for before, now in zip(then.workers, self.status().workers, strict=False):
            if now.state == pb.WORKER_STATE_DEAD != before.state:
                self._uplink.lose_rank(now.rank, f"rank {now.rank} died while its node was joining")

    def _heartbeat(self) -> SlaveMessage:
        return SlaveMessage(heartbeat=self.status())

    def _hear(self, outlets: Outlets, message: MasterMessage) -> None:
        if message.HasField("call"):
            outlets[message.call.mesh].of(message.call.lane).post(message.call.body)
        elif message.HasField("shutdown"):
            self._follow(pb.Event(state=pb.STATE_DRAINING, detail=message.shutdown))
            raise LinkLost("has stopped")
        else:
            self._follow(message.heartbeat)

    def _follow(self, event: pb.Event) -> None:
        if event.state == pb.STATE_DRAINING:
            self._follows_drain = True
            self.lifecycle.move(event.state, f"the master {event.detail}")
        elif event.state == pb.STATE_FAILED or not self.lifecycle.move(
            event.state, event.detail, event.recovering_groups
        ):
            self._wait(f"the master is {describe(event)}")

    def _wait(self, detail: str) -> None:
        if not self.lifecycle.move(pb.STATE_STARTING, detail):
            self.lifecycle.move(pb.STATE_RECOVERING, detail)


async def _route_to(master: Address) -> tuple[str, str]:
    """This node's IP address on the way to the master, and the master's."""
    if master.path:
        return "127.0.0.1", "127.0.0.1"
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(master.host, master.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as route:
        route.connect(address)  # sends nothing
        return route.getsockname()[0], route.getpeername()[0]
