"""Either end of a stream between two daemons: a master and a slave, or an edge and its cloud."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, NoReturn, Protocol, TypeVar

import grpc
from google.protobuf.message import Message

from executor.tasks import background_tasks
from stepring.channel import CLIENT_OPTIONS, MAX_MESSAGE_BYTES

HEARTBEAT_SECONDS = 0.5
REDIAL_SECONDS = 0.25
MAX_UNSENT = 1 << 16

Sent = TypeVar("Sent", bound=Message)
Heard = TypeVar("Heard", bound=Message)


class LinkLost(Exception):
    """The message says how, as a phrase about the other end."""


class Wire(Protocol):
    async def read(self) -> object: ...

    async def write(self, message: Message, /) -> None: ...


class Link(Generic[Sent, Heard]):
    def __init__(self, wire: Wire, heartbeat: Callable[[], Sent], silence: float) -> None:
        """The link is lost when the other end has said nothing for `silence` seconds."""
        self._wire = wire
        self._heartbeat = heartbeat
        self._silence = silence
        self._unsent: asyncio.Queue[Sent] = asyncio.Queue(MAX_UNSENT)
        self._overflowed = False
        self._heard_at = time.monotonic()

    @property
    def ending(self) -> str:
        """For a stream that gRPC has ended, which it also does when its pings go unanswered."""
        silent = time.monotonic() - self._heard_at
        if silent > 2 * HEARTBEAT_SECONDS:
            return f"has been silent for {silent:.0f} s"
        return "closed its connection"

    def send(self, message: Sent) -> None:
        # Nothing may follow a message that was dropped.
        self._overflowed |= self._unsent.full()
        if not self._overflowed:
            self._unsent.put_nowait(message)

    def beat(self) -> None:
        self.send(self._heartbeat())

    async def run(self, hear: Callable[[Heard], None]) -> NoReturn:
        """Raises LinkLost."""
        try:
            async with background_tasks() as spawn:
                spawn(self._write())
                spawn(self._keep_beating())
                while True:
                    hear(await self.read())
        except (grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            raise LinkLost(self.ending) from None

    async def read(self) -> Heard:
        try:
            async with asyncio.timeout(self._silence):
                message = await self._wire.read()
        except TimeoutError:
            raise LinkLost(f"has been silent for {self._silence:g} s") from None
        if not isinstance(message, Message):
            raise LinkLost(self.ending)
        self._heard_at = time.monotonic()
        return message  # type: ignore[return-value]

    async def _write(self) -> None:
        while True:
            await self._wire.write(await self._unsent.get())

    async def _keep_beating(self) -> None:
        while not self._overflowed:
            self.beat()
            await asyncio.sleep(HEARTBEAT_SECONDS)
        raise LinkLost(f"has left {MAX_UNSENT} messages unread")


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
