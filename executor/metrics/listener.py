"""Answers GET /metrics.

prometheus_client's own server gives each client a thread with no deadline, and does the TLS
handshake where it accepts, so that one silent client would stop every scrape.
"""

import asyncio
import ssl
import traceback
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus

from prometheus_client import Metric, generate_latest

from executor.address import Address
from executor.errors import fault_for
from executor.logs import log
from executor.metrics.families import collect
from executor.node.base import Node
from executor.tasks import Spawn, background_tasks
from stepring import Tls

TIMEOUT = 10.0
MAX_CLIENTS = 64
MAX_HEAD_BYTES = 16 << 10
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Snapshot:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


class _Clients:
    def __init__(self, node: Node, spawn: Spawn) -> None:
        self._node = node
        self._spawn = spawn
        self._tasks: list[asyncio.Task[None]] = []

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        # A scrape is over at once, so the oldest is one that has gone silent.
        if len(self._tasks) >= MAX_CLIENTS:
            self._tasks.pop(0).cancel()
        self._tasks.append(task := self._spawn(self._serve(reader, writer)))
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            async with asyncio.timeout(TIMEOUT):
                method, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")
                status, body = await self._answer(method, rest.partition(b" ")[0])
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {CONTENT_TYPE}\r\n"
                    f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == b"HEAD" else body))
                writer.close()
                await writer.wait_closed()

    async def _answer(self, method: bytes, target: bytes) -> tuple[HTTPStatus, bytes]:
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET /metrics\n"
        if target.partition(b"?")[0] != b"/metrics":
            return HTTPStatus.NOT_FOUND, b"use GET /metrics\n"
        try:
            # Making the text takes longer than reading, so steps pass meanwhile.
            snapshot = _Snapshot(collect(self._node))
            return HTTPStatus.OK, await asyncio.to_thread(generate_latest, snapshot)
        except Exception:  # never worth the daemon's life
            log.error("could not read the metrics", stack=traceback.format_exc())
            return HTTPStatus.INTERNAL_SERVER_ERROR, b"see the daemon's log\n"


@asynccontextmanager
async def serving_metrics(node: Node) -> AsyncIterator[None]:
    settings = node.settings
    if not settings.metrics_listen:
        yield
        return
    address = Address.parse(settings.metrics_listen)
    tls = _context(settings.tls) if settings.tls and not address.is_local else None
    async with AsyncExitStack() as stack:
        bound = stack.enter_context(address.listening("--metrics-listen"))
        accept = _Clients(node, await stack.enter_async_context(background_tasks())).accept
        if address.path:
            server = await asyncio.start_unix_server(accept, sock=bound, limit=MAX_HEAD_BYTES)
        else:
            address = replace(address, port=bound.getsockname()[1])
            server = await asyncio.start_server(
                accept,
                sock=bound,
                limit=MAX_HEAD_BYTES,
                ssl=tls,
                ssl_handshake_timeout=TIMEOUT if tls else None,
            )
        log.info("serving metrics", address=str(address), mutual_tls=bool(tls))
        try:
            yield
        finally:
            server.close()


def _context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca)
        context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        raise fault_for(error)(f"cannot use the TLS files for --metrics-listen: {error}") from None
    context.verify_mode = ssl.CERT_REQUIRED
    return context
