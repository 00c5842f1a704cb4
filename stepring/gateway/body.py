"""A request's body: read within bounds of size, time and memory, and parsed within one of work."""

import asyncio
import codecs
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import grpc
import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request

from stepring import StepringError
from stepring.gateway.http import CLIENT_TIMEOUT
from stepring.gateway.input_threads import SMALL_BODY_BYTES

# Once this much is held, large bodies are taken in one at a time.
HELD_BYTES = 64 << 20
# The parser holds the GIL throughout, so these bound how long the event loop waits for it.
MAX_VALUES = 1 << 21
MAX_OBJECTS = 1 << 18  # about all values and keys but integers
MAX_SYNTAX = 8 << 20  # bytes outside of strings, and two for each escape
SCAN_BYTES = 64 << 10


class Bodies:
    """What the bodies that have not yet become tokens share."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.held_bytes = 0
        self.overdraft = asyncio.Lock()

    @contextmanager
    def new(self) -> Iterator["Body"]:
        body = Body(self)
        try:
            yield body
        finally:
            body.discard()


class Body:
    def __init__(self, bodies: Bodies) -> None:
        self.data = bytearray()
        self._bodies = bodies
        self._has_overdraft = False

    async def read(self, request: Request) -> None:
        bodies, loop = self._bodies, asyncio.get_running_loop()
        self._check_size(int(request.headers.get("content-length", 0)))
        deadline = loop.time() + CLIENT_TIMEOUT
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                async for part in request.stream():
                    self._check_size(len(self.data) + len(part))
                    self.data += part
                    bodies.held_bytes += len(part)
                    if self._needs_overdraft():
                        # Each body ahead has this deadline, and the wait is not the client's fault.
                        left = deadline - loop.time()
                        timeout.reschedule(None)
                        self._has_overdraft = await bodies.overdraft.acquire()
                        timeout.reschedule(loop.time() + left)
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive in {CLIENT_TIMEOUT:g} s") from None

    def discard(self) -> None:
        self._bodies.held_bytes -= len(self.data)
        self.data = bytearray()  # a thread may still be reading the old one
        if self._has_overdraft:
            self._has_overdraft = False
            self._bodies.overdraft.release()

    def _check_size(self, size: int) -> None:
        if size > (limit := self._bodies.max_bytes):
            raise HTTPException(413, f"the body is over --max-body-bytes, {limit} bytes")

    def _needs_overdraft(self) -> bool:
        is_full = self._bodies.held_bytes > HELD_BYTES
        return is_full and len(self.data) > SMALL_BODY_BYTES and not self._has_overdraft


def parse_json(data: bytes | bytearray) -> object:
    check_counts([data], "the body")
    try:
        return pydantic_core.from_json(data[3:] if data.startswith(codecs.BOM_UTF8) else data)
    except ValueError as error:
        message = f"the body: Invalid JSON: {error}"
        raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message) from None


def check_counts(documents: Sequence[bytes | bytearray], name: str) -> None:
    """Raises if together they would be too much work to parse."""
    if sum(map(len, documents)) <= MAX_OBJECTS:
        return
    quotes = others = commas = syntax = 0
    for data in documents:
        at, quotes = 0, quotes + quotes % 2  # one that is malformed hides nothing in the next
        while at < len(data):
            raw = bytes(data[at : at + SCAN_BYTES])
            piece = raw.replace(b"\\\\", b"")
            at += SCAN_BYTES + piece.endswith(b"\\")  # past what that escapes
            parts = piece.replace(b'\\"', b"").split(b'"')
            outside = b"".join(parts[quotes % 2 :: 2]).translate(None, b" \t\r\n")
            quotes += len(parts) - 1
            others += len(outside) - len(outside.translate(None, b"[{.eE"))
            commas += outside.count(b",")
            syntax += len(outside) + len(raw) - len(piece) + 2 * piece.count(b"\\")
            for count, limit, what in (
                (quotes // 2 + others, MAX_OBJECTS, "values that are not integers"),
                (commas + 1, MAX_VALUES, "values"),
                (syntax, MAX_SYNTAX, "bytes outside of strings, with two for each escape"),
            ):
                if count > limit:
                    message = f"{name} has more than the limit of {limit} {what}"
                    raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message)
