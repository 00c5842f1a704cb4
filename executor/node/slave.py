"""A slave: it keeps its own workers, joins the master, and relays calls and replies."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from executor import preflight
from executor.address import Address
from executor.cluster.compatibility import facts_of, memory_of
from executor.cluster.link import Link, LinkLost
from executor.config.settings import Settings
from executor.errors import ConfigError, Fault
from executor.lifecycle import Lifecycle, describe
from executor.node.base import Node
from executor.plan import Plan
from executor.pool.process_control import ProcessControl
from executor.tasks import Spawn
from stepring.channel import CLIENT_OPTIONS, MAX_MESSAGE_BYTES, async_channel
from stepring.errors import explain
from stepring.v1 import executor_pb2 as pb
from stepring.v1.cluster_pb2 import Hello, Loss, MasterMessage, Relayed, SlaveMessage
from stepring.v1.cluster_pb2_grpc import ClusterStub
from stepring.v1.worker_pb2 import Reply

REDIAL_SECONDS = 0.25
LINGER_SECONDS = 1.0


class Slave(Node):
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        super().__init__(settings, lifecycle)
        self._master = Address.parse(settings.master or "")
        self._link: Link[SlaveMessage, MasterMessage] | None = None
        self._weights = ""
        self._follows_drain = False

    async def work(self, plan: Plan, keeper: ProcessControl, spawn: Spawn) -> None:
        spawn(self._fetch_weights(plan))
        # One channel for all tries: a closed one goes on dialling until its calls are collected.
        options = channel_options(self.settings.keepalive)
        async with async_channel(str(self._master), self.settings.tls, options) as channel:
            await self._keep_joining(ClusterStub(channel), plan, keeper)
        self.lifecycle.over.set()

    async def _keep_joining(self, stub: Any, plan: Plan, keeper: ProcessControl) -> None:
        timeout, alone_since = self.settings.load_timeout, time.monotonic()
        while not self._follows_drain:
            had_weights = bool(self._weights)
            why = await self._join(stub, plan, keeper)
            if self._link or not had_weights:
                self._link, alone_since = None, time.monotonic()
            if time.monotonic() > alone_since + timeout:
                raise Fault(f"waited {timeout:g} s for the master at {self._master}: {why}")
            if had_weights:
                self._wait(f"waiting for the master at {self._master}: {why}")
            await asyncio.sleep(0 if self._follows_drain else REDIAL_SECONDS)

    async def drain(self) -> None:
        """Stays for as long as the master drains. Otherwise the master waits for its return."""
        over = self.lifecycle.over
        with suppress(TimeoutError):
            # Nodes are often stopped together, and the master's signal may be the later one.
            await asyncio.wait_for(over.wait(), LINGER_SECONDS if self._link else 0)
        if self._follows_drain:
            await over.wait()  # the master's drain and the link's silence both have deadlines
        over.set()

    def on_reply(self, mesh: int, lane: str, rank: int, reply: Reply) -> None:
        if self._link:
            if reply.HasField("health"):
                self._link.beat()  # so that the master's status never lags behind its state
            body = reply.SerializeToString()
            self._link.send(SlaveMessage(reply=Relayed(mesh=mesh, lane=lane, rank=rank, body=body)))

    def on_loss(self, rank: int, message: str) -> None:
        if self._link:
            self._link.beat()
            self._link.send(SlaveMessage(loss=Loss(rank=rank, message=message)))

    async def _fetch_weights(self, plan: Plan) -> None:
        self._weights = await preflight.fetch_weights(plan, self.progress)

    async def _join(self, stub: Any, plan: Plan, keeper: ProcessControl) -> str:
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
            facts=facts_of(plan),
            memory=memory_of(self.settings),
            model=self.settings.model,
            weights=self._weights,
            status=self.status(),
            slave_ip=slave_ip,
            master_ip=master_ip,
        )
        try:
            # If it fails, the read says why.
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await asyncio.wait_for(call.write(SlaveMessage(hello=hello)), silence)
            first = await link.read()
            self._link = link
            self._report_losses_since(hello.status)
            self._hear(keeper, first)
            await link.run(partial(self._hear, keeper))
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
                self.on_loss(now.rank, f"rank {now.rank} died while its node was joining")

    def _heartbeat(self) -> SlaveMessage:
        return SlaveMessage(heartbeat=self.status())

    def _hear(self, keeper: ProcessControl, message: MasterMessage) -> None:
        if message.HasField("call"):
            keeper.post(message.call.mesh, message.call.lane, message.call.body)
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


def channel_options(keepalive: float) -> list[tuple[str, int]]:
    """gRPC then drops a connection that has gone silent about when the link does, and redials."""
    keepalive_ms = int(keepalive * 1000)
    options = dict(CLIENT_OPTIONS) | {
        # A call is a scheduler's request and a little more.
        "grpc.max_receive_message_length": 2 * MAX_MESSAGE_BYTES,
        "grpc.keepalive_time_ms": keepalive_ms,
        "grpc.keepalive_timeout_ms": keepalive_ms,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.ping_timeout_ms": keepalive_ms,
        "grpc.min_reconnect_backoff_ms": 2 * keepalive_ms,  # the time that one dial may take
        "grpc.dns_min_time_between_resolutions_ms": 1000,  # a new master may have a new address
    }
    return list(options.items())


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
