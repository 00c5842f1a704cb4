"""The deadlines around uvicorn, shortened, and routing between daemons of unequal size."""

import asyncio
import json
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai
import psutil
import pytest

from executor.cli.listings import OneDaemon
from stepring.gateway import server
from stepring.gateway.app import create_app
from stepring.gateway.fleet import Fleet
from stepring.gateway.routing import Router
from tests.daemon import ROOT, run_daemon, wait_for
from tests.stepring.gateway.support import NAME, Api, run_gateway


@pytest.fixture(scope="module")
def daemons(model):
    with (
        run_daemon(
            model.folder, model_name=NAME, kv_blocks=4, max_model_len=256, wait=False
        ) as small,
        run_daemon(model.folder, model_name=NAME, kv_blocks=300) as large,
    ):
        small.wait_ready()
        yield small, large


@contextmanager
def in_this_process(daemon, **options):
    async def serve():
        async with Fleet([OneDaemon(daemon.address)]).running() as fleet:
            api.server = server.Server(create_app(Router(fleet)), **options)
            await api.server.serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        api = Api(f"127.0.0.1:{listener.getsockname()[1]}")
        api.place, api.server = listener.getsockname(), None
        api.thread = threading.Thread(target=asyncio.run, args=[serve()])
        api.thread.start()
        try:
            wait_for(lambda: api.server and api.server.started)
            yield api
        finally:
            api.server.should_exit = True
            api.thread.join(60)


def test_a_request_goes_to_a_target_that_has_room_for_it(daemons, model):
    small, large = (daemon.address for daemon in daemons)
    for targets in (small, large), (large, small):
        with run_gateway(targets) as api:
            for prompt in "a" * 100, "b" * 500:
                assert api.complete(prompt, 5).choices[0].text == model.greedy(prompt, 5)


def test_headers_that_never_end_lose_their_connection(daemons, monkeypatch):
    monkeypatch.setattr(server, "CLIENT_TIMEOUT", 0.3)
    with in_this_process(daemons[1]) as api, socket.create_connection(api.place, 30) as slow:
        slow.sendall(b"GET /health HTTP/1.1\r\nHost")
        assert slow.recv(1) == b""
        assert (
            api.complete("a", 1000, extra_body={"ignore_eos": True}).usage.completion_tokens == 1000
        )


def test_an_idle_https_connection_does_not_wait_out_the_drain(daemons, tmp_path):
    subprocess.run(
        [ROOT / "examples/make_certs.sh", tmp_path, "web", "localhost"], check=True, timeout=60
    )
    files = {"ssl_certfile": tmp_path / "web.pem", "ssl_keyfile": tmp_path / "web.key"}
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    with (
        in_this_process(daemons[1], drain_timeout=1000, **files) as api,
        context.wrap_socket(socket.create_connection(api.place, 30), server_hostname="localhost"),
    ):
        wait_for(lambda: api.server.server_state.connections)
        api.server.should_exit = True
        # Closing politely would take asyncio's 30 s.
        wait_for(lambda: not api.thread.is_alive(), 25)


def test_requests_that_outlast_the_drain_get_openais_errors(daemons, caplog):
    worker = psutil.Process(daemons[1].worker_pids[0])
    with in_this_process(daemons[1], drain_timeout=0.1) as api, ThreadPoolExecutor() as threads:
        stream = api.complete("a", 4000, stream=True)
        worker.suspend()
        try:
            whole = threads.submit(api.complete, "b", 5)
            wait_for(lambda: api.requests == 2)
            api.server.should_exit = True
            with pytest.raises(openai.APIError, match="the gateway is stopping"):
                list(stream)
            assert whole.exception().status_code == 503
        finally:
            worker.resume()
    # The stream too, though it has sent 200.
    lines = [each.fields for each in caplog.records if each.message == "request"]
    assert [(each["status"], each["finished"]) for each in lines] == [(503, {"error": 1})] * 2


def test_a_request_that_is_still_being_read_when_the_drain_ends_gets_503(daemons):
    body = json.dumps({"model": NAME, "prompt": "a", "max_tokens": 2}).encode()
    with (
        in_this_process(daemons[1], drain_timeout=0) as api,
        closing(HTTPConnection(*api.place, 30)) as slow,
    ):
        wait_for(api.is_healthy)
        slow.request("POST", "/v1/completions", headers={"Content-Length": str(len(body))})
        wait_for(lambda: api.requests == 1)
        api.server.should_exit = True
        answer = slow.getresponse()
        assert (answer.status, b"the gateway is stopping" in answer.read()) == (503, True)


def test_an_idle_connection_outlives_the_five_seconds_that_clients_reuse_it_for(daemons):
    with in_this_process(daemons[1]) as api, closing(HTTPConnection(*api.place, 30)) as kept:
        wait_for(api.is_healthy)
        kept.request("GET", "/v1/models")
        first = kept.getresponse().read()
        time.sleep(5.5)
        kept.request("GET", "/v1/models")
        assert kept.getresponse().read() == first
