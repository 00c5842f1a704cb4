"""uvicorn, with deadlines for the waits in which it has none, and its parsing paced."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from stepring.gateway.http import CLIENT_TIMEOUT, WRITE_AT_ONCE
from stepring.gateway.pacing import Pacer

DRAIN_SECONDS = 30.0
# For the errors of requests that the drain has cut off.
ERROR_GRACE_SECONDS = 5
# A client that was told to keep its connection may have a request on its way.
LINGER_SECONDS = 1.0
FLUSH_SECONDS = 0.2
CLOSE_HEADER = (b"connection", b"close")
MAX_HEADER_BYTES = 64 << 10
# One read can hold 40,000 chunks of a body, which h11 takes half a second to parse.
PARSED_AT_ONCE = 4 << 10


class Server(uvicorn.Server):
    def __init__(
        self, app: Any, drain_timeout: float = DRAIN_SECONDS, drain_delay: float = 0, **options: Any
    ) -> None:
        """Told to stop, it listens for `drain_delay` more, and then drains for `drain_timeout`."""
        options |= {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        # The default of 5 s is also how long clients reuse a connection, so the two would race.
        options["timeout_keep_alive"] = CLIENT_TIMEOUT
        options["timeout_graceful_shutdown"] = drain_timeout + ERROR_GRACE_SECONDS
        options["h11_max_incomplete_event_size"] = MAX_HEADER_BYTES

        class OwnConnection(Connection):
            probes, uploads = Pacer(), Pacer()

        super().__init__(uvicorn.Config(app, http=OwnConnection, **options))
        self._connection = OwnConnection
        self._routes = app.state.routes
        self._drain_timeout = drain_timeout
        self._drain_delay = drain_delay

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._routes.is_stopping = True
        # Clients then close their connections themselves, which races with none of their requests.
        self.server_state.default_headers = [*self.config.encoded_headers, CLOSE_HEADER]
        listens_until = time.monotonic() + self._drain_delay
        while time.monotonic() < listens_until and not self.force_exit:  # noqa: ASYNC110
            await asyncio.sleep(FLUSH_SECONDS)
        # uvicorn itself would only cancel the requests that are left.
        asyncio.get_running_loop().call_later(self._drain_timeout, self._routes.give_up)
        await self._stop_listening(sockets or [])
        await super().shutdown()

    async def _stop_listening(self, listeners: list[socket.socket]) -> None:
        """Closing a listener would reset the connections that the kernel has made for it."""
        loop, config, made = asyncio.get_running_loop(), self.config, []
        copies = [each.dup() for each in listeners]
        for server in self.servers:
            server.close()
        for listener in listeners:
            listener.close()
        for copy in copies:
            with copy, suppress(OSError):
                copy.setblocking(False)
                for _ in range(config.backlog):
                    made.append(copy.accept()[0])
        protocol = partial(self._connection, config, self.server_state, self.lifespan.state)
        adoptions = (loop.connect_accepted_socket(protocol, each, ssl=config.ssl) for each in made)
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                await asyncio.gather(*adoptions, return_exceptions=True)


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
        self.app = self._run_app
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
        seconds = LINGER_SECONDS if self._is_ending else CLIENT_TIMEOUT
        self._timer = self.loop.call_later(seconds, self._end_if_idle, self.cycle)
        super().on_response_complete()

    def shutdown(self) -> None:
        """uvicorn would close it at once, and over TLS wait 30 s for an idle client to answer."""
        self._is_ending = True
        if not self.cycle or self.cycle.response_complete:
            self._timer.cancel()
            self._timer = self.loop.call_later(LINGER_SECONDS, self._end_if_idle, self.cycle)

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["http_version"] == "1.1":  # so a body of unknown length goes in chunks
            scope["extensions"] = {WRITE_AT_ONCE: self._write_chunk}
        await self.config.loaded_app(scope, receive, send)

    def _write_chunk(self, data: bytes) -> bool:
        """The way through ASGI and h11 is a fifth of a token's cost. h11 counts no chunks."""
        if self.flow.write_paused or self.transport.is_closing():
            return False
        self.transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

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
