"""uvicorn, with deadlines for the waits in which it has none, and its parsing paced."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from stepring.gateway.http import CLIENT_TIMEOUT
from stepring.gateway.pacing import Pacer

DRAIN_SECONDS = 30
# For the errors of requests that the drain has cut off.
ERROR_GRACE_SECONDS = 5
FLUSH_SECONDS = 0.2
MAX_HEADER_BYTES = 64 << 10
# One read can hold 40,000 chunks of a body, which h11 takes half a second to parse.
PARSED_AT_ONCE = 4 << 10


class Server(uvicorn.Server):
    def __init__(self, app: Any, give_up: Callable[[], None], **options: Any) -> None:
        """`give_up` fails the open requests, which uvicorn itself would only cancel."""
        options |= {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        # The default of 5 s is also how long clients reuse a connection, so the two would race.
        options["timeout_keep_alive"] = CLIENT_TIMEOUT
        options["timeout_graceful_shutdown"] = DRAIN_SECONDS + ERROR_GRACE_SECONDS
        options["h11_max_incomplete_event_size"] = MAX_HEADER_BYTES

        class OwnConnection(Connection):
            probes, uploads = Pacer(), Pacer()

        super().__init__(uvicorn.Config(app, http=OwnConnection, **options))
        self._give_up = give_up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._give_up)
        await super().shutdown(sockets)


class PacedReader:
    """Stands between a transport and its parser. Both it and uvicorn may pause the reading."""

    def __init__(self, transport: asyncio.Transport, parse: Callable[[bytes], None]) -> None:
        self._transport = transport
        self._parse = parse
        self._unparsed = bytearray()
        self._catching_up: asyncio.Task[None] | None = None
        self._is_paused = False

    def take(self, data: bytes, pacer: Pacer) -> None:
        if not self._catching_up and len(data) <= PARSED_AT_ONCE and pacer.try_turn():
            self._parse(data)
            return
        self._unparsed += data
        self._transport.pause_reading()
        self._catching_up = self._catching_up or asyncio.create_task(self._catch_up(pacer))

    def pause_reading(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        if not self._catching_up:
            self._transport.resume_reading()

    def close(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()

    async def _catch_up(self, pacer: Pacer) -> None:
        while self._unparsed:
            await pacer.turn()
            if self._transport.is_closing():
                return
            piece = bytes(self._unparsed[:PARSED_AT_ONCE])
            del self._unparsed[:PARSED_AT_ONCE]
            self._parse(piece)
        self._catching_up = None
        if not (self._is_paused or self._transport.is_closing()):
            self._transport.resume_reading()


class Connection(H11Protocol):
    # Apart, so that /health is not in line behind a burst of requests.
    probes: Pacer
    uploads: Pacer
    _reader: PacedReader
    _timer: asyncio.TimerHandle
    _unread_timer: asyncio.TimerHandle | None = None
    _is_ending = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reader = PacedReader(transport, super().data_received)
        self.flow = FlowControl(cast(asyncio.Transport, self._reader))
        self._timer = self.loop.call_later(CLIENT_TIMEOUT, self._end_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._cancel_unread_timer()
        self._reader.close()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._reader.take(data, self.probes if data.startswith(b"GET ") else self.uploads)

    def pause_writing(self) -> None:
        """Closing would wait for ever to write what the client does not read."""
        self._unread_timer = self.loop.call_later(CLIENT_TIMEOUT, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._cancel_unread_timer()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        seconds = FLUSH_SECONDS if self._is_ending else CLIENT_TIMEOUT
        self._timer = self.loop.call_later(seconds, self._end_if_idle, self.cycle)
        super().on_response_complete()

    def shutdown(self) -> None:
        """Over TLS, closing would wait 30 s for an idle client to answer."""
        self._is_ending = True
        super().shutdown()
        if not self.cycle or self.cycle.response_complete:
            self._timer.cancel()
            self._end_if_idle(self.cycle)

    def _cancel_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()

    def _end_if_idle(self, last_request: object) -> None:
        """uvicorn's own timer stops at a request's first byte, and this one after its headers."""
        if self.cycle is not last_request:
            return
        if self._is_ending and self.transport.get_write_buffer_size():
            self._timer = self.loop.call_later(FLUSH_SECONDS, self._end_if_idle, last_request)
        else:
            self.transport.abort()
