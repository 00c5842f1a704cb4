"""What both ends of a connection agree on."""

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
