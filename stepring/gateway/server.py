"""uvicorn, with deadlines for the two waits in which it has none or too long a one."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from stepring.gateway.http import CLIENT_TIMEOUT

DRAIN_SECONDS = 30
# For the errors of requests that the drain has cut off.
ERROR_GRACE_SECONDS = 5
FLUSH_SECONDS = 0.2


class Server(uvicorn.Server):
    def __init__(self, app: Any, give_up: Callable[[], None], **options: Any) -> None:
        """`give_up` fails the open requests, which uvicorn itself would only cancel."""
        options |= {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        # The default of 5 s is also how long clients reuse a connection, so the two would race.
        options["timeout_keep_alive"] = CLIENT_TIMEOUT
        timeout = DRAIN_SECONDS + ERROR_GRACE_SECONDS
        super().__init__(
            uvicorn.Config(app, http=Connection, timeout_graceful_shutdown=timeout, **options)
        )
        self._give_up = give_up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._give_up)
        await super().shutdown(sockets)


class Connection(H11Protocol):
    _timer: asyncio.TimerHandle
    _is_ending = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(CLIENT_TIMEOUT, self._end_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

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

    def _end_if_idle(self, last_request: object) -> None:
        """uvicorn's own timer stops at a request's first byte, and this one after its headers."""
        if self.cycle is not last_request:
            return
        if self._is_ending and self.transport.get_write_buffer_size():
            self._timer = self.loop.call_later(FLUSH_SECONDS, self._end_if_idle, last_request)
        else:
            self.transport.abort()
