"""HTTP with a bound on everything that a client can do slowly or too much, and OpenAI's errors."""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager

import grpc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from stepring import StepringError

Code = grpc.StatusCode
CLIENT_TIMEOUT = 60.0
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
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: Exception) -> JSONResponse:
    status, code, message, field = 500, None, "the gateway failed; its log says why", ""
    if isinstance(error, StepringError):
        status, code = STATUSES.get(error.code, (500, None))
        message, field = str(error), error.field.removeprefix("sampling.")
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = "rate_limit" if status == 429 else "server" if status >= 500 else "invalid_request"
    param = PARAMS.get(field, field or None)
    body = {"message": message, "type": f"{kind}_error", "param": param, "code": code}
    return JSONResponse({"error": body}, status, getattr(error, "headers", HEADERS.get(status)))


async def read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {CLIENT_TIMEOUT:g} s") from None
    return bytes(body)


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
    """Server-sent events. The status goes out with the first, so until then it can be an error."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._turn = asyncio.Lock()  # a request's choices share its stream

    async def send(self, event: object) -> None:
        # Escaped to ASCII, since clients split lines at more characters than the standard does.
        await self._send_data(json.dumps(event, separators=(",", ":")).encode())

    async def end(self, error: StepringError | None = None) -> None:
        await self._send_data(bytes(error_response(error).body) if error else b"[DONE]", last=True)

    async def _send_data(self, data: bytes, last: bool = False) -> None:
        message = {"type": "http.response.body", "body": b"data: %s\n\n" % data}
        try:
            async with self._turn, asyncio.timeout(CLIENT_TIMEOUT):
                if not self.has_begun:
                    self.has_begun = True
                    await self._send({**START_OF_EVENTS})
                await self._send(message | {"more_body": not last})
        except TimeoutError:
            raise ClientDisconnect from None
