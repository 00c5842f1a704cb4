import http.client
import socket
import ssl
from contextlib import ExitStack

import pytest

from executor.address import Address
from executor.config.load import load_settings
from executor.errors import ConfigError
from executor.metrics.listener import MAX_CLIENTS
from tests.daemon import cli, run_daemon, wait_for
from tests.executor.cluster.support import make_cert
from tests.executor.metrics.support import Scrape, get, metrics_address, scrape
from tests.executor.support import NULL
from tests.namespace import run_in_namespace


def connect(daemon):
    address = Address.parse(metrics_address(daemon))
    return socket.create_connection((address.host, address.port), timeout=10)


def test_only_a_get_of_metrics_is_answered(daemon):
    address = metrics_address(daemon)
    assert get(address, "/metrics?x=1")[0] == 200
    assert get(address, method="HEAD") == (200, "")
    assert get(address, "/") == (404, "use GET /metrics\n")
    assert get(address, method="DELETE")[0] == 405


def test_silent_and_garbled_clients_keep_no_scrape_out(daemon):
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(daemon)) for _ in range(MAX_CLIENTS + 3)]
        clients[-1].sendall(b"\xff\x00\r\n\r\n")
        clients[-2].sendall(b"GET /" + b"x" * 20_000)
        assert clients[-1].recv(12) == b"HTTP/1.1 405"
        assert scrape(daemon)("state", state="ready") == 1
        assert clients[0].recv(1) == b""
    assert not daemon.errors


def test_an_address_in_use_is_named(daemon, tiny_llama):
    address = metrics_address(daemon)
    flags = ["--model", tiny_llama, "--listen", "127.0.0.1:0", "--metrics-listen", address]
    result = cli("serve", *flags)
    assert result.returncode == 1
    assert f"{address} is already in use" in result.stderr
    assert "--metrics-listen" in result.stderr


def test_an_open_address_needs_tls_or_an_opt_in():
    flags = {"model": "m", "metrics_listen": "0.0.0.0:7651"}
    with pytest.raises(ConfigError, match=r"metrics_listen: .* can be reached from other machines"):
        load_settings(flags, {})
    assert load_settings(flags | {"insecure": True}, {}).metrics_listen


def test_a_unix_socket_answers_before_the_model_is_loaded(tiny_llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("m") / "s"
    settings = {"backend": NULL, "nodes": 2, "dp": 2, "metrics_listen": f"unix:{path}"}
    with run_daemon(tiny_llama, wait=False, **settings) as daemon:
        wait_for(lambda: daemon.logged("waiting for node 1"), 120)
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(10)
            client.connect(str(path))
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            now = Scrape(client.makefile(newline="").read().partition("\r\n\r\n")[2])
        daemon.process.terminate()
        assert (daemon.exit_code(), path.exists()) == (0, False)
    assert (now("state", state="starting"), now("worker_ready", rank=1)) == (1, 0)


def test_an_open_address_takes_only_clients_with_a_certificate(tiny_llama, tmp_path):
    run_in_namespace(check_tls, tiny_llama, tmp_path)


def check_tls(model, folder):
    node, client = make_cert(folder, "node", "127.0.0.1"), make_cert(folder, "client")
    context = ssl.create_default_context(cafile=client.ca)
    with run_daemon(model, wait=False, backend=NULL, tls=node, metrics_listen="0.0.0.0:7651") as d:
        wait_for(lambda: d.logged("serving metrics"))
        for tls in (None, context):
            with pytest.raises((OSError, http.client.HTTPException)):
                get("127.0.0.1:7651", tls=tls)
        context.load_cert_chain(client.cert, client.key)
        with socket.create_connection(("127.0.0.1", 7651)):  # it never starts its handshake
            status, text = get("127.0.0.1:7651", tls=context)
        assert (status, "stepring_state" in text, d.errors) == (200, True, [])
