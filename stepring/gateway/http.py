"""HTTP with a bound on everything that a client can do slowly or too much, and OpenAI's errors."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import asynccontextmanager

import grpc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Scope, Send

from stepring import StepringError
from stepring.gateway.pacing import Pacer

Code = grpc.StatusCode
CLIENT_TIMEOUT = 60.0
PIECE_CHARACTERS = 32 << 10
MAX_MESSAGE_CHARACTERS = 2000  # a chat template's error may quote all of its input
STATUSES = {
    Code.INVALID_ARGUMENT: (400, None),
    Code.OUT_OF_RANGE: (400, "context_length_exceeded"),
    Code.UNAUTHENTICATED: (401, "invalid_api_key"),
    Code.NOT_FOUND: (404, "model_not_found"),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    Code.UNAVAILABLE: (503, None),
    Code.DEADLINE_EXCEEDED: (503, None),
}
PARAMS = {"token_ids": "prompt", "adapter": "model"}  # the daemon's names for them
START_OF_EVENTS = {
    "type": "http.response.start",
    "status": 200,
    "headers": ((b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")),
}
# An extension in the scope: it writes a piece of a body that has begun, or says that it cannot now.
WRITE_AT_ONCE = "stepring.write_at_once"
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def status_of(error: Exception) -> int:
    if isinstance(error, StepringError):
        return STATUSES.get(error.code, (500, None))[0]
    return error.status_code if isinstance(error, HTTPException) else 500


def error_response(error: Exception) -> JSONResponse:
    status, code = status_of(error), None
    message, field = "the gateway failed; its log says where", ""
    if isinstance(error, StepringError):
        _, code = STATUSES.get(error.code, (500, None))
        message, field = str(error)[:MAX_MESSAGE_CHARACTERS], error.field.removeprefix("sampling.")
    elif isinstance(error, HTTPException):
        message = error.detail
    kind = "rate_limit" if status == 429 else "server" if status >= 500 else "invalid_request"
    param = PARAMS.get(field, field or None)
    body = {"message": message, "type": f"{kind}_error", "param": param, "code": code}
    return JSONResponse({"error": body}, status, getattr(error, "headers", HEADERS.get(status)))


async def send_json(send: Send, fragments: Iterator[str], pacer: Pacer) -> None:
    """A long answer is written as the client takes it, and so goes without its length."""
    await pacer.turn()
    piece, has_more = _next_piece(fragments)
    length = [] if has_more else [(b"content-length", b"%d" % len(piece))]
    headers = [*length, (b"content-type", b"application/json")]
    await _send_in_time(send, {"type": "http.response.start", "status": 200, "headers": headers})
    while True:
        message = {"type": "http.response.body", "body": piece, "more_body": has_more}
        await _send_in_time(send, message)
        if not has_more:
            return
        await pacer.turn()
        piece, has_more = _next_piece(fragments)


def _next_piece(fragments: Iterator[str]) -> tuple[bytes, bool]:
    taken, size = [], 0
    for fragment in fragments:
        taken.append(fragment)
        if (size := size + len(fragment)) >= PIECE_CHARACTERS:
            break
    return "".join(taken).encode(), size >= PIECE_CHARACTERS


async def _send_in_time(send: Send, message: Message) -> None:
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            await send(message)
    except TimeoutError:
        raise ClientDisconnect from None


async def while_connected(request: Request, work: Coroutine[None, None, None]) -> None:
    """Cancels the work if the client hangs up. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        worker.cancel()

    async with first_error(), asyncio.TaskGroup() as group:
        worker, watcher = group.create_task(work), group.create_task(watch())
        worker.add_done_callback(lambda _: watcher.cancel())


@asynccontextmanager
async def first_error() -> AsyncIterator[None]:
    try:
        yield
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class EventStream:
    """Server-sent events. The status goes out with the first, so until then it can be an error.

    A timer for each event would cost more than the event. The server's own ends a connection whose
    client reads nothing.
    """

    def __init__(self, scope: Scope, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._write_at_once = scope.get("extensions", {}).get(WRITE_AT_ONCE, lambda _: False)
        self._beginning = asyncio.Lock()  # a request's choices share its stream

    async def send(self, event: str) -> None:
        body = f"data: {event}\n\n".encode()
        if not (self.has_begun and self._write_at_once(body)):
            await self._send_body(body, has_more=True)

    async def end(self, error: StepringError | None = None) -> None:
        data = bytes(error_response(error).body) if error else b"[DONE]"
        await self._send_body(b"data: %s\n\n" % data, has_more=False)

    async def _send_body(self, body: bytes, has_more: bool) -> None:
        async with self._beginning:
            if not self.has_begun:
                await _send_in_time(self._send, {**START_OF_EVENTS})
                self.has_begun = True
        await self._send({"type": "http.response.body", "body": body, "more_body": has_more})
