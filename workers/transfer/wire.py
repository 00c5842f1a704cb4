"""Both ends of the gRPC stream between two ranks. Import it only in a worker, after the fork."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc
from xxhash import xxh3_128_digest

from stepring.v1.executor_pb2 import CODE_DATA_LOSS, CODE_UNAVAILABLE, Code
from stepring.v1.peer_pb2 import Read, Source
from stepring.v1.worker_pb2 import TransferSpec
from workers.errors import ConfigError
from workers.transfer.errors import TransferError
from workers.transfer.transport import Convert, Transport

SERVICE = "stepring.v1.internal.KvBlocks"
CHECKSUM_BYTES = 16
MAX_STREAMS = 256
MAX_CHANNELS = 1024
PING = memoryview(b"stepring")
OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A chunk is at least one block, which a large model makes tens of megabytes.
    ("grpc.max_receive_message_length", 1 << 30),
)
_STATUS = {code.value[0]: code for code in grpc.StatusCode}


class Stream:
    """Answers come in the order of the requests."""

    def __init__(self, channel: grpc.Channel, address: str, seconds: float, fetch: Convert) -> None:
        self._address = address
        self._fetch = fetch
        self._requests: queue.SimpleQueue[Read | None] = queue.SimpleQueue()  # a window of them
        method: Any = channel.stream_stream(f"/{SERVICE}/Read", Read.SerializeToString)
        self._call = method(iter(self._requests.get, None), timeout=seconds)

    def send(self, read: Read) -> None:
        self._requests.put(read)

    def receive(self) -> memoryview:
        try:
            message = memoryview(next(self._call))
        except grpc.RpcError as error:
            code = Code.ValueType(error.code().value[0])
            known = code if code in Code.values() else CODE_UNAVAILABLE
            raise TransferError(known, f"{self._address}: {error.details()}") from None
        chunk = self._fetch(message[CHECKSUM_BYTES:])
        if xxh3_128_digest(chunk) != message[:CHECKSUM_BYTES]:
            raise TransferError(CODE_DATA_LOSS, f"a chunk from {self._address} is damaged")
        return chunk

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()


class Wire:
    def __init__(self, spec: TransferSpec, transport: Transport) -> None:
        self._spec = spec
        self._transport = transport
        self._channels: OrderedDict[str, grpc.Channel] = OrderedDict()
        self._lock = threading.Lock()

    def listen(
        self,
        host: str,
        port: int,
        read: Callable[[Read], memoryview],
        on_thread: Callable[[], None],
    ) -> int:
        """Returns the port. The server lasts as long as the process."""

        def serve(requests: Iterator[Read], context: grpc.ServicerContext) -> Iterator[bytes]:
            try:
                with self._transport.sending() as stage:
                    for request in requests:
                        chunk = read(request) if request.handle else PING
                        yield b"".join((xxh3_128_digest(chunk), stage(chunk)))
            except TransferError as error:
                context.abort(_STATUS[error.code], str(error))

        method: Any = grpc.stream_stream_rpc_method_handler(serve, Read.FromString)
        self._server = grpc.server(
            ThreadPoolExecutor(MAX_STREAMS, "kv-source", on_thread),
            [grpc.method_handlers_generic_handler(SERVICE, {"Read": method})],
            options=OPTIONS,
        )
        address = _joined(host, port)
        try:
            if self._spec.tls_cert:
                cert, key, ca = self._pems
                credentials = grpc.ssl_server_credentials([(key, cert)], ca, True)
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(
                f"cannot serve KV on {address}; choose another --kv-host or --kv-port"
            ) from None
        self._server.start()
        return port

    @contextmanager
    def open(self, source: Source, seconds: float) -> Iterator[Stream]:
        address = _joined(source.host, source.port)
        if source.tls_name:
            address = f"{source.tls_name}@{address}"
        with self._transport.receiving() as fetch:
            stream = Stream(self._channel(address), address, seconds, fetch)
            try:
                yield stream
            except TransferError as error:
                if error.code == CODE_UNAVAILABLE:
                    # Most likely its worker is gone, and gRPC would dial that port for ever.
                    with self._lock:
                        self._channels.pop(address, None)
                raise
            finally:
                stream.close()

    def _channel(self, address: str) -> grpc.Channel:
        """One that is dropped from the table closes when its last stream has."""
        with self._lock:
            if address not in self._channels:
                self._channels[address] = self._dial(address)
            self._channels.move_to_end(address)
            if len(self._channels) > MAX_CHANNELS:
                self._channels.popitem(last=False)
            return self._channels[address]

    def _dial(self, address: str) -> grpc.Channel:
        name, _, target = address.rpartition("@")
        if not self._spec.tls_cert:
            return grpc.insecure_channel(target, OPTIONS)
        cert, key, ca = self._pems
        options = [*OPTIONS, ("grpc.ssl_target_name_override", name)] if name else OPTIONS
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(ca, key, cert), options)

    @cached_property
    def _pems(self) -> list[bytes]:
        spec = self._spec
        return [Path(path).read_bytes() for path in (spec.tls_cert, spec.tls_key, spec.tls_ca)]


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
