"""Two gateways before one daemon, as their operator sees them. Each token is the last plus one."""

import asyncio
import codecs
import json
import logging
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from executor.errors import ConfigError
from executor.model.template_file import read_template
from stepring.gateway.app import create_app
from stepring.gateway.routing import Router
from stepring.identity.parts import CHAT_TEMPLATE
from tests.daemon import run_daemon, wait_for
from tests.doubles import Fault
from tests.executor.support import FAULTY
from tests.stepring.gateway.support import NAME, run_gateway
from tests.stepring.gateway.watching_support import ask, scrape, total_of

SECRET = "my-private-words"
CHAT = [{"role": "user", "content": "Why?"}]
DAEMONS_TEMPLATE = "{% for m in messages %}\n[{{ m.role }}]\n{{ m.content }}\n{% endfor %}\nA"
GATEWAYS_TEMPLATE = (
    "{% if error %}{{ raise_exception(error) }}{% endif %}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
    "[TOOL_CALLS][{{ call.function | tojson }}]{% endfor %}{% endfor %}K"
)
KV_BLOCKS, BLOCK_SIZE = 40, 16


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watching")
    as_on_windows = codecs.BOM_UTF8 + DAEMONS_TEMPLATE.replace("\n", "\r\n").encode()
    (folder / "daemon.jinja").write_bytes(as_on_windows)
    (folder / "gateway.jinja").write_text(GATEWAYS_TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def daemon(model, files):
    with run_daemon(
        model.folder,
        model_name=NAME,
        backend=FAULTY,
        backend_options={"release": str(files / "release"), "at_load": str(files / "at_load")},
        kv_blocks=KV_BLOCKS,
        block_size=BLOCK_SIZE,
        chat_template=files / "daemon.jinja",
        log_level="DEBUG",
    ) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def generated(daemon, files):
    """Before a gateway has the daemon."""
    flags = "--chat", "--chat-template", files / "gateway.jinja", "--max-tokens", 2, "Why?"
    return daemon.cli("generate", *flags).stdout


@pytest.fixture(scope="module")
def api(daemon, generated):
    with run_gateway([daemon.address]) as api:
        yield api


@pytest.fixture(scope="module")
def keyed(daemon, files, generated):
    flags = ["--chat-template", files / "gateway.jinja", "--log-level", "debug"]
    with run_gateway([daemon.address], flags=flags, key="sesame") as api:
        yield api


def growth(api):
    before = scrape(api)
    return lambda name, **by: total_of(scrape(api), name, **by) - total_of(before, name, **by)


def line_of(api, request_id):
    def lines():
        records = map(json.loads, api.log().split("\n")[:-1])
        return [each for each in records if each.get("request_id") == request_id]

    [line] = wait_for(lines)
    return line


def test_tokens_and_times_are_counted_once_by_the_gateway_that_served(api, keyed):
    ours, others = growth(api), growth(keyed)
    prompt = list(range(100, 140))
    api.complete(prompt, 7)
    list(api.complete(prompt, 9, n=2, stream=True, extra_body={"stop_token_ids": [142]}))
    expected = {
        "vllm:prompt_tokens_total": 3 * 40,
        "vllm:generation_tokens_total": 7 + 2 * 3,
        "vllm:time_to_first_token_seconds_count": 3,
        "vllm:inter_token_latency_seconds_count": 6 + 2 * 2,
        "vllm:request_time_per_output_token_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 3,
        "vllm:request_prompt_tokens_sum": 3 * 40,
        "vllm:request_generation_tokens_sum": 7 + 2 * 3,
        "vllm:prefix_cache_queries_total": 3 * 40,
        "vllm:prefix_cache_hits_total": 2 * 2 * BLOCK_SIZE,
    }
    wait_for(lambda: ours("vllm:prefix_cache_queries_total") >= 3 * 40)
    assert {name: ours(name, model_name=NAME) for name in expected} == expected
    assert {name: others(name) for name in expected} == dict.fromkeys(expected, 0)
    endings = [ours("vllm:request_success_total", finished_reason=r) for r in ("length", "stop")]
    assert endings == [1, 2]
    first, rest, whole = (
        ours(f"vllm:{name}_seconds_sum")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    )
    assert 0 < first < first + rest <= whole
    assert ours("http_requests_total", handler="/v1/completions", status="2xx") == 2


def test_the_queue_the_kv_and_preemptions(api, keyed, files):
    grown, release = growth(api), files / "release"
    prompts = [[Fault.SLEEP] + [number] * (10 * BLOCK_SIZE - 1) for number in range(6)]

    def load(gateway):
        scraped = scrape(gateway)
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return [total_of(scraped, f"vllm:{name}") for name in names]

    with ThreadPoolExecutor() as threads:
        try:
            answer = threads.submit(api.complete, prompts, 8 * BLOCK_SIZE)
            wait_for(lambda: sum(load(api)[:2]) == 6 and load(api)[0])
            wait_for(lambda: load(keyed) == [0, 0, load(api)[2]])
            running, waiting, kv = load(api)
        finally:
            release.touch()
        answer.result()
    release.unlink()
    assert waiting >= 2
    assert running * 10 / KV_BLOCKS <= kv <= 1
    wait_for(lambda: load(api) == [0, 0, 0])
    assert grown("vllm:num_preemptions_total") > 0


def test_a_request_has_one_line_and_its_id_reaches_the_daemon(api, daemon):
    body = {"prompt": [1, 2, 3], "max_tokens": 4, "n": 2}
    assert ask(api, "/v1/completions", body, **{"X-Request-Id": "trace-1"})[:2] == (200, "trace-1")
    line = line_of(api, "trace-1")
    assert 0 < line.pop("first_token_seconds") <= line.pop("seconds")
    assert line.pop("timestamp")
    assert line == {
        "event": "request",
        "level": "info",
        "request_id": "trace-1",
        "method": "POST",
        "route": "/v1/completions",
        "status": 200,
        "client": "127.0.0.1",
        "model": NAME,
        "prompt_tokens": 3,
        "completion_tokens": 8,
        "finished": {"length": 2},
    }
    wait_for(lambda: len(daemon.logged("trace-1")) == 2)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ('a "b" %s {c}\\', 'a "b" %s {c}\\'),
        (b"caf\xc3\xa9\t\x1b[2J", "caf%C3%A9%09%1B[2J"),
        ("x" * 127 + " " + "y" * 9000, "x" * 127),
    ],
    ids=["punctuation", "no ASCII", "long"],
)
def test_an_id_is_bounded_and_stays_text(api, given, kept):
    body = {"prompt": "a", "max_tokens": 1}
    assert ask(api, "/v1/completions", body, **{"X-Request-Id": given})[:2] == (200, kept)
    assert line_of(api, kept)["status"] == 200


def test_what_a_client_wrote_reaches_no_log_and_no_label(keyed, daemon):
    chat = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 2}
    grown = growth(keyed)
    for status, path, body, method in (
        (200, "/v1/chat/completions", chat | {"user": SECRET}, None),
        (400, "/v1/chat/completions", chat | {"chat_template_kwargs": {"error": SECRET}}, None),
        (400, "/v1/chat/completions", chat | {SECRET: 1}, None),
        (400, "/v1/chat/completions", chat | {"structured_outputs": {"regex": f"({SECRET}"}}, None),
        (404, "/v1/chat/completions", chat | {"model": SECRET}, None),
        (404, f"/v1/models/{SECRET}", None, None),
        (404, f"/{SECRET}?{SECRET}", None, None),
        (405, "/v1/models", None, SECRET),
    ):
        answered, request_id, _ = ask(keyed, path, body, method)
        assert answered == line_of(keyed, request_id)["status"] == status
    assert SECRET not in keyed.log() + scrape(keyed).text + daemon.log_file.read_text()
    assert grown("stepring_gateway_requests_total", status="400") == 3
    assert grown("http_requests_total", status="4xx") == 7
    assert grown("vllm:request_success_total") == 1


def test_a_bug_is_logged_by_its_place_and_without_its_message(caplog):
    async def buggy(request):
        raise KeyError(request.query_params["text"])

    async def send(message):
        sent.append(message)

    app, sent = create_app(Router([])), []
    app.add_route("/buggy", buggy)
    scope = {"type": "http", "method": "GET", "path": "/buggy"}
    scope |= {"query_string": f"text={SECRET}".encode(), "headers": [(b"x-request-id", b"7")]}
    with pytest.raises(RuntimeError, match="request 7 raised KeyError") as raised:
        asyncio.run(app(scope, None, send))
    logging.error("as the server would", exc_info=raised.value)
    assert "in buggy" in caplog.text
    assert SECRET not in caplog.text
    assert (sent[0]["status"], dict(sent[0]["headers"])[b"x-request-id"]) == (500, b"7")


def test_the_key_guards_the_metrics_and_probes_are_logged_only_for_debugging(api, keyed):
    paths = "/metrics", "/live", "/health"
    assert [ask(keyed, path, Authorization="")[0] for path in paths] == [401, 200, 200]
    assert line_of(keyed, ask(keyed, "/live")[1])["level"] == "debug"
    ask(api, "/live")
    line_of(api, ask(api, "/v1/models")[1])
    assert '"/live"' not in api.log()


def test_a_stream_for_http_1_0_has_no_chunks(api):
    body = json.dumps({"model": NAME, "prompt": [1], "max_tokens": 5, "stream": True})
    with socket.create_connection(api.address.split(":"), 30) as connection:
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        events = connection.makefile("rb").read().partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert [each[:6] for each in events] == [b"data: "] * 6 + [b""]


def test_each_template_holds_where_it_was_given(api, keyed, daemon, model, generated):
    for gateway, template in (api, DAEMONS_TEMPLATE), (keyed, GATEWAYS_TEMPLATE):
        tokens = gateway.fetch("/tokenize", {"messages": CHAT})[1]["tokens"]
        assert tokens == model.encode(CHAT, chat_template=template)
    assert generated == "LM\n"
    assert CHAT_TEMPLATE in daemon.client.info().model.identity_parts


def test_the_form_of_calls_follows_the_template(api, keyed, model):
    body = {"messages": CHAT, "tools": [{"type": "function", "function": {"name": "f"}}]}
    texts = [model.tokenizer.decode(g.fetch("/tokenize", body)[1]["tokens"]) for g in (api, keyed)]
    assert ["You can call these tools" in text for text in texts] == [True, False]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read that file: No such file"),
        (b"", "never reads `messages`"),
        (b"\n{% for m in messages %}", "line 2: Unexpected end of template"),
        (b"{{ messages | shout }}", "line 1: No filter named 'shout'"),
        (json.dumps({"chat_template": DAEMONS_TEMPLATE}).encode(), "is JSON"),
        (DAEMONS_TEMPLATE.encode("utf-16"), "save it as UTF-8"),
        (DAEMONS_TEMPLATE.encode("utf-16-le"), "save it as UTF-8"),
    ],
    ids=["missing", "empty", "open block", "filter", "JSON", "UTF-16", "UTF-16 with no mark"],
)
def test_a_file_that_is_no_template(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=f"--chat-template {tmp_path}/file.*{cause}"):
        read_template(str(tmp_path / "file"))


def test_a_wrong_template_ends_the_start(daemon, tmp_path):
    listen = f"unix:{tmp_path}/socket"
    done = daemon.cli("gateway", "--listen", listen, "--chat-template", os.devnull)
    assert (done.returncode, "is no chat template" in done.stderr) == (78, True)


def test_a_hang_up_and_a_recovery(api, daemon, files):
    grown, release = growth(api), files / "release"
    (files / "at_load").write_text("wait")
    os.kill(daemon.worker_pids[0], signal.SIGKILL)
    with ThreadPoolExecutor() as threads:
        try:
            wait_for(lambda: ask(api, "/health")[0] == 503)
            with pytest.raises(openai.APITimeoutError):
                api.complete([1], 3, timeout=0.2, extra_headers={"X-Request-Id": "impatient"})
            assert line_of(api, "impatient")["status"] == 499
            answer = threads.submit(api.complete, [1], 3, n=2)
            wait_for(lambda: total_of(scrape(api), "vllm:num_requests_waiting") == 2)
            assert ask(api, "/live")[0] == 200
            assert total_of(scrape(api), "stepring_gateway_ready") == 0
            assert total_of(scrape(api), "stepring_gateway_daemon_up") == 0
        finally:
            release.touch()
        assert answer.result().usage.completion_tokens == 6
    assert grown("stepring_gateway_requests_total", status="499") == 1
    assert total_of(scrape(api), "stepring_gateway_ready") == 1
