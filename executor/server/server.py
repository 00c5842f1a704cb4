"""The gRPC server's socket and its transport settings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc

from executor.config.settings import Settings
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.node.base import Node
from executor.server.services import add_services
from stepring import StepringError
from stepring.channel import MAX_MESSAGE_BYTES

# Time for the last answers to leave. Health watches never end, so they are cut after it.
STOP_GRACE = 1.0
MAX_CALLS = 4096


@asynccontextmanager
async def listening(settings: Settings, node: Node) -> AsyncIterator[None]:
    keepalive_ms = int(settings.keepalive * 1000)
    options = {
        # By default a second daemon would share the port, and each would get half the calls.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.keepalive_time_ms": keepalive_ms,
        "grpc.keepalive_timeout_ms": keepalive_ms,
        "grpc.http2.ping_timeout_ms": keepalive_ms,
        "grpc.http2.max_pings_without_data": 0,
        # A long prefill sends no data, and a client may ping through it as often as it likes.
        "grpc.http2.min_ping_interval_without_data_ms": 0,
        "grpc.http2.max_ping_strikes": 0,
    }
    server = grpc.aio.server(options=list(options.items()), maximum_concurrent_rpcs=MAX_CALLS)
    add_services(server, node)
    address = settings.address
    address.ensure_free()
    try:
        if tls := settings.tls:
            port = server.add_secure_port(str(address), tls.server_credentials())
        else:
            port = server.add_insecure_port(str(address))
    except StepringError as error:
        raise ConfigError(str(error)) from None
    except RuntimeError:
        raise Fault(f"cannot listen on {address}; choose another --listen") from None
    await server.start()
    log.info("listening", address=str(replace(address, port=port)), mutual_tls=bool(tls))
    try:
        yield
    finally:
        await server.stop(STOP_GRACE)
