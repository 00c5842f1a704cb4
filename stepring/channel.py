"""What both ends of a connection agree on."""

from collections.abc import Sequence

import grpc

from stepring.tls import Tls

DEFAULT_ADDRESS = "127.0.0.1:7650"
MAX_MESSAGE_BYTES = 64 << 20

CLIENT_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings are how a silent daemon is told from a long prefill.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The default backs off to two minutes, and shares that wait between a process's channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    # An http_proxy is set for downloads, and cannot reach a daemon.
    ("grpc.enable_http_proxy", 0),
)

Options = Sequence[tuple[str, int | str]]


def blocking_channel(address: str, tls: Tls | None) -> grpc.Channel:
    target, named = _dialled(address)
    if tls:
        return grpc.secure_channel(target, tls.client_credentials(), [*CLIENT_OPTIONS, *named])
    return grpc.insecure_channel(target, CLIENT_OPTIONS)


def async_channel(
    address: str, tls: Tls | None, options: Options = CLIENT_OPTIONS
) -> grpc.aio.Channel:
    target, named = _dialled(address)
    if tls:
        return grpc.aio.secure_channel(target, tls.client_credentials(), [*options, *named])
    return grpc.aio.insecure_channel(target, options)


def _dialled(address: str) -> tuple[str, Options]:
    """Where to connect, and the name that the certificate must have if that is not the host's.

    A Unix socket has no host. `NAME@host:port` is for one of a name's several addresses.
    """
    name, _, target = address.rpartition("@")
    if address.startswith("unix:"):
        name, target = "localhost", address
    return target, [("grpc.ssl_target_name_override", name)] if name else []
