"""Bytes both ways between a gateway and its scheduler, and the messages in them."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Protocol, cast

import grpc
from google.protobuf.message import DecodeError, Message

from stepring.async_client import AsyncClient
from stepring.errors import translated
from stepring.v1.scheduling_pb2 import Piece
from stepring.v1.scheduling_pb2_grpc import SchedulingStub

if TYPE_CHECKING:
    from stepring.v1.scheduling_pb2_grpc import SchedulingAsyncStub

PIECE_BYTES = 256 << 10
LENGTH_BYTES = 4
FLUSH_TIMEOUT = 1.0


class Pipe(Protocol):
    """A write waits while the other end is behind. Only a read tells that the pipe has broken."""

    async def read(self) -> bytes:
        """Empty at the end."""

    async def write(self, data: bytes) -> None: ...

    async def end_writing(self) -> None: ...


def framed(message: Message) -> bytes:
    data = message.SerializeToString()
    return len(data).to_bytes(LENGTH_BYTES, "little") + data


async def messages(pipe: Pipe, most_bytes: int = 1 << 32) -> AsyncIterator[bytes]:
    """Raises DecodeError for one that is longer."""
    unread = bytearray()
    while data := await pipe.read():
        unread += data
        while len(unread) >= (
            end := LENGTH_BYTES + int.from_bytes(unread[:LENGTH_BYTES], "little")
        ):
            message = bytes(unread[LENGTH_BYTES:end])
            del unread[:end]
            yield message
        if end > most_bytes:
            raise DecodeError(f"a message is over {most_bytes} bytes")


class SocketPipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        with suppress(ConnectionError):
            return await self._reader.read(PIECE_BYTES)
        return b""

    async def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)
            with suppress(ConnectionError):
                await self._writer.drain()

    async def end_writing(self) -> None:
        if not self._writer.is_closing():
            with suppress(OSError):
                self._writer.write_eof()


@asynccontextmanager
async def over_socket(end: socket.socket) -> AsyncIterator[Pipe]:
    """It closes the socket."""
    reader, writer = await asyncio.open_unix_connection(sock=end, limit=PIECE_BYTES)
    try:
        yield SocketPipe(reader, writer)
        writer.close()
        with suppress(OSError):
            await asyncio.wait_for(writer.wait_closed(), FLUSH_TIMEOUT)
    finally:
        writer.transport.abort()


class CallPipe:
    """To the scheduler that a daemon runs. A read raises StepringError if the call has failed."""

    def __init__(self, client: AsyncClient) -> None:
        self._address = client.address
        self._call = cast("SchedulingAsyncStub", SchedulingStub(client._channel)).Attach()

    async def read(self) -> bytes:
        with translated(self._address):
            piece = await self._call.read()
        return piece.data if isinstance(piece, Piece) else b""

    async def write(self, data: bytes) -> None:
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            for start in range(0, len(data), PIECE_BYTES):
                await self._call.write(Piece(data=data[start : start + PIECE_BYTES]))

    async def end_writing(self) -> None:
        with suppress(asyncio.InvalidStateError, grpc.RpcError):
            await self._call.done_writing()

    def close(self) -> None:
        self._call.cancel()
