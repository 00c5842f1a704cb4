"""The official client, and some rude ones, against one daemon."""

import codecs
import http.client
import json
import os
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest

from tests.daemon import ROOT, run_daemon, wait_for
from tests.stepring.gateway.support import NAME, Api, assert_gives_reference_text, run_gateway
from tests.stepring.gateway.tool_support import WE, WEATHER
from tests.thinking import TEXT, reasoning_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
MAX_REQUESTS, MAX_BODY = 70, 100_000


@pytest.fixture(scope="module")
def daemon(model):
    with run_daemon(model.folder, model_name=NAME, block_size=16, kv_blocks=250) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def api(daemon):
    flags = ["--max-requests", MAX_REQUESTS, "--max-body-bytes", MAX_BODY]
    with run_gateway([daemon.address], flags=flags, key="sesame") as api:
        yield api


def steps(daemon):
    return daemon.client.status().groups[0].steps


def post(api, body, length=None):
    """A connection that has sent a request, and reads nothing."""
    host, port = api.address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    data = json.dumps({"model": NAME, "prompt": "a"} | body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def test_greedy_text_is_transformers(api, model):
    assert_gives_reference_text(api, model)


def test_models(api):
    assert [each.id for each in api.openai.models.list()] == [NAME]
    assert api.openai.models.retrieve(NAME).max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match=f"there are: {NAME}") as caught:
        api.complete("a", 1, model="other")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_a_conversation_as_clients_write_it(api, model):
    first = api.chat(HELLO, 5).choices[0].message
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, first.model_dump(), *HELLO]
    plain = [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": first.content},
        *HELLO,
    ]
    extra = {"chat_template_kwargs": {"opening": "Well"}, "logit_bias": {}, "seed": None}
    answer = api.chat(messages, 12, extra_body=extra).choices[0].message.content
    assert answer == model.greedy(plain, 12, opening="Well")
    with pytest.raises(openai.BadRequestError, match="it cannot set messages"):
        api.chat(HELLO, 1, extra_body={"chat_template_kwargs": {"messages": []}})


def test_batches_of_prompts_and_usage(api, model):
    prompts = ["one", "three"]
    expected = [model.greedy(prompt, 7) for prompt in prompts for _ in range(2)]
    for form in prompts, [model.encode(prompt) for prompt in prompts]:
        answer = api.complete(form, 7, n=2)
        assert [(each.index, each.text) for each in answer.choices] == list(enumerate(expected))
        assert answer.usage.to_dict() == {
            "prompt_tokens": 8,
            "completion_tokens": 28,
            "total_tokens": 36,
        }
    *chunks, last = api.complete(
        prompts, 7, n=2, stream=True, stream_options={"include_usage": True}
    )
    texts = [
        "".join(c.choices[0].text for c in chunks if c.choices[0].index == i) for i in range(4)
    ]
    assert (texts, last.choices, last.usage) == (expected, [], answer.usage)


def test_seeds(api, model):
    def texts(**options):
        return [each.text for each in api.complete("a", 20, temperature=1, **options).choices]

    drawn = texts(seed=-1, n=3)
    assert len(set(drawn)) == 3
    assert texts(seed=-1, n=3) == drawn != texts(seed=7, n=3)
    assert texts() != texts()
    assert texts(top_p=0) == texts(extra_body={"top_k": 1}) == [model.greedy("a", 20)]


def test_stops(api, model, daemon):
    text = model.greedy("stop", 60)
    start = text.index(" w", 20) + 2
    stop = text[start : start + 7]  # from inside one token into later ones
    before = steps(daemon)
    choice = api.complete("stop", 3000, stop=["never", stop]).choices[0]
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = api.complete("stop", 3000, stop=stop, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == choice.text
    assert steps(daemon) - before < 3000

    ids = model.reference.greedy(model.encode("stop"), 9)
    choice = api.complete("stop", 60, extra_body={"stop_token_ids": ids[-1:]}).choices[0]
    assert choice.text == model.tokenizer.decode(ids[: ids.index(ids[-1])])
    assert choice.finish_reason == "stop"


def test_logprobs_are_transformers(api, model):
    choice = api.chat(HELLO, 20, logprobs=True, top_logprobs=3).choices[0]
    entries, prompt = choice.logprobs.content, model.encode(HELLO)
    ids = model.ids(entry.token for entry in entries)
    expected = model.reference.logits(prompt + ids[:-1])[len(prompt) - 1 :].log_softmax(-1)
    for entry, id_, row in zip(entries, ids, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[id_]), abs=1e-3)
        top = {each.token: each.logprob for each in entry.top_logprobs}
        assert model.ids(top) == row.topk(3).indices.tolist()
        assert list(top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    data = bytes(byte for entry in entries for byte in entry.bytes)
    assert data.decode(errors="replace") == choice.message.content

    legacy = api.complete(prompt, 20, logprobs=3).choices[0].logprobs
    assert legacy.tokens == [entry.token for entry in entries]
    assert legacy.token_logprobs == pytest.approx([entry.logprob for entry in entries], abs=1e-3)
    assert [len(each) for each in legacy.top_logprobs] == [3] * 20


def test_token_rules(api, model):
    def ids(max_tokens=12, **extra):
        choice = api.complete("rule", max_tokens, logprobs=0, extra_body=extra).choices[0]
        return model.ids(choice.logprobs.tokens)

    free, [a, b] = ids(), model.encode("ab")
    assert ids(logit_bias={a: 100}) == [a] * 12
    assert ids(logit_bias={free[0]: -100})[0] != free[0]
    assert set(ids(allowed_token_ids=[a, b])) <= {a, b}
    assert ids(logit_bias={a: 100, b: 50}, bad_words=["aaa"]) == [a, a, b] * 4
    assert ids(logit_bias={a: 100}, stop_token_ids=[a], min_tokens=5)[5:] == [a]
    answer = api.complete("rule", 12, logit_bias={a: 100}, stop="a", extra_body={"min_tokens": 5})
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("aaaaa", "stop")


def test_a_cached_prefix_serves_only_its_own_salt(api, daemon):
    def computed(salt):
        before = daemon.client.status().groups[0].computed_tokens
        api.complete("salted " * 10, 1, extra_body={"cache_salt": salt})
        return daemon.client.status().groups[0].computed_tokens - before

    assert [computed(salt) for salt in ("a", "a", "b", None)] == [70, 6, 70, 70]


def test_tokenize_and_detokenize(api, model):
    text = 'Grüße, "世界"\n' * 300
    status, answer = api.fetch("/tokenize", {"prompt": text, "return_token_strs": True})
    assert (status, answer["tokens"]) == (200, ids := model.encode(text))
    assert answer["count"] == len(ids) > answer["max_model_len"] == 4096
    assert model.ids(answer["token_strs"]) == ids
    assert api.fetch("/detokenize", {"model": NAME, "tokens": ids}) == (200, {"prompt": text})

    chat = {"model": NAME, "messages": HELLO}
    assert api.fetch("/tokenize", chat)[1]["tokens"] == model.encode(HELLO)
    with_tools = api.fetch("/tokenize", chat | {"tools": [WEATHER]})[1]["tokens"]
    assert "Today's weather." in api.fetch("/detokenize", {"tokens": with_tools})[1]["prompt"]
    for path, body, status in (
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/detokenize", {"tokens": [512]}, 400),
    ):
        assert api.fetch(path, body)[0] == status
    assert Api(api.address, "sesam").fetch("/tokenize", chat)[0] == 401


def test_a_long_answer_that_is_sent_in_pieces_has_what_its_stream_has(api):
    options = {"n": 3, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 20}
    whole = api.chat(HELLO, 30, **options).choices
    parts = [chunk.choices[0] for chunk in api.chat(HELLO, 30, stream=True, **options)]
    for index, choice in enumerate(whole):
        own = [part for part in parts if part.index == index]
        assert choice.message.content == "".join(part.delta.content for part in own)
        streamed = [entry.token for part in own for entry in part.logprobs.content]
        assert [entry.token for entry in choice.logprobs.content] == streamed
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [20] * 30
    assert len(whole) == 3


IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"prompt": "a", "suffix": "b"}, "suffix", "does not support"),
        ({"prompt": "a", "logit_bias": {"512": 5}}, "logit_bias", "512"),
        ({"prompt": "a", "logit_bias": {"1": 101}}, "logit_bias.1", "less than or equal to 100"),
        ({"prompt": "a", "logit_bias": dict.fromkeys(range(1025))}, "logit_bias", "at most 1024"),
        ({"prompt": "a", "min_tokens": 17}, "min_tokens", "over the 16 of max_tokens"),
        ({"prompt": "a", "structured_outputs": {}}, "structured_outputs", "exactly one of"),
        ({"prompt": "a", "temprature": 0}, "temprature", "does not support"),
        ({"prompt": "a", "temperature": "hot"}, "temperature", "valid number"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
        ({"prompt": "a", "max_tokens": 4096}, "prompt", "maximum context length is 4096"),
        ({"prompt": "a", "max_tokens": 4090}, "max_tokens", "do not fit in the KV cache"),
        ({"prompt": "a", "thinking_budget": 5}, "thinking_budget", "think"),
        ({"prompt": "a", "stop": ""}, "stop.0", "at least 1 character"),
        ({"prompt": "a", "n": MAX_REQUESTS + 1}, "n", "over the limit"),
        ({"prompt": "", "stream": True}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [512], "stream": True}, "prompt", "outside the vocabulary"),
        ({"prompt": [[1] * 300] * 60 + [[512]], "stream": True}, "prompt", "vocabulary"),
        ({"prompt": "a" * 90_000}, "prompt", "asks for more than that in the prompt"),
        ({"prompt": [1, "a"]}, "prompt", "must be a text"),
        ({"prompt": "\ud800"}, None, "Invalid JSON"),
        ({}, "prompt", "required"),
        ({"messages": []}, "messages", "at least 1 item"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools.0.function", "required"),
        ({"messages": HELLO, "tools": [WE, WE]}, "tools", "the same name"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"messages": HELLO, "tool_choice": "any"}, "tool_choice", 'must be "none"'),
        ({"messages": HELLO, "tools": [WEATHER], "tool_choice": WE}, "tool_choice", "not among"),
        ({"messages": [{"role": "user", "content": None}]}, "messages.0", "needs content"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages.0", "tool_call_id"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": [{"role": "user", "content": IMAGE}]}, "images", "torch backend runs text"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api, body, param, message):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    status, answer = api.fetch(path, {"model": NAME} | body)
    error = answer["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


def test_bodies(api):
    body = json.dumps({"model": NAME, "prompt": "a"}, indent=1).replace("\n", "\r\n").encode()
    status, answer = api.fetch("/v1/completions", codecs.BOM_UTF8 + body)
    assert (status, answer["usage"]["completion_tokens"]) == (200, 16)
    for wrong in b"", b"[]", b"\xff", body[:-1], b"[" * 50_000:
        status, answer = api.fetch("/v1/completions", wrong)
        assert (status, answer["error"]["message"][:9]) == (400, "the body:")
    assert api.fetch("/v1/completions", iter([b" " * (MAX_BODY + 1)]))[0] == 413  # in chunks
    with post(api, {}, length=10**12) as connection:
        assert b" 413 " in connection.recv(100)
    for path, status in ("/v1/embeddings", 404), ("/v1/completions", 405):
        assert (got := api.fetch(path))[0] == status
        assert got[1]["error"]["message"]


def test_the_key(api):
    stranger = Api(api.address, "sesam")
    for call in stranger.openai.models.list, lambda: stranger.complete("a", 1):
        with pytest.raises(openai.AuthenticationError) as caught:
            call()
        assert caught.value.code == "invalid_api_key"
    assert stranger.is_healthy()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks(api, daemon, stream):
    before = steps(daemon)
    with post(api, {"max_tokens": 3900, "stream": stream}):
        wait_for(lambda: steps(daemon) > before + 20)
    wait_for(lambda: api.requests == 0)
    # This needs every block, so it would have had to wait for all of those tokens.
    api.complete([int(stream)] * 3999, 1)
    assert steps(daemon) - before < 3900


def test_a_full_queue(api):
    with ExitStack() as stack:
        stack.enter_context(post(api, {"max_tokens": 3900, "n": MAX_REQUESTS - 1}))
        stack.enter_context(post(api, {}, length=5000))  # the rest of its body never comes
        wait_for(lambda: api.requests == MAX_REQUESTS)
        with pytest.raises(openai.RateLimitError) as caught:
            api.complete("a", 1)
        assert caught.value.response.headers["retry-after"] == "1"
    wait_for(lambda: api.requests == 0)
    assert api.complete("a", 1).usage.completion_tokens == 1


def test_64_streams_outlive_a_worker(api, model, daemon):
    prompts = [f"Stream {number}" for number in range(64)]
    worker, before = psutil.Process(daemon.worker_pids[0]), steps(daemon)
    worker.suspend()  # so that none ends before all are open
    with ThreadPoolExecutor(64) as pool:
        streams = pool.map(lambda p: list(api.complete(p, 120, stream=True, logprobs=0)), prompts)
        wait_for(lambda: api.requests == 64)
        worker.resume()
        wait_for(lambda: steps(daemon) > before + 10)
        worker.suspend()
        still_open = api.requests
        worker.kill()
        assert still_open > 32, "too few were cut short to show anything"
        for prompt, chunks in zip(prompts, streams, strict=True):
            model.assert_whole(prompt, chunks, 120)
    assert "SIGKILL" in daemon.wait_recovered().cause


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "0.0.0.0:0", "--api-key", "k"], "can be reached from other machines"),
        (["--listen", "127.0.0.1:0", "--api-key", " "], "the API key is empty"),
        (["--listen", "127.0.0.1:0", "--https-cert", __file__], "must be a PEM certificate"),
    ],
)
def test_flags_that_would_leave_it_open(daemon, flags, message):
    result = daemon.cli("gateway", *flags)
    assert result.returncode == os.EX_CONFIG
    assert message in result.stderr


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    folder = reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"))
    with run_daemon(folder, model_name=NAME, kv_blocks=32, early_stopping_text=TEXT) as daemon:
        yield daemon


def test_a_thinking_budget_and_a_model_with_no_chat_template(reasoner):
    with run_gateway([reasoner.address]) as api:
        answer = api.complete("Hi<think>", 5, extra_body={"thinking_budget": 0})
        assert answer.choices[0].text == TEXT
        with pytest.raises(openai.BadRequestError, match="chat template: there is none"):
            api.chat(HELLO, 1)


def test_https_on_a_socket_and_a_drain(reasoner, tmp_path):
    subprocess.run([ROOT / "examples/make_certs.sh", tmp_path, "gateway"], check=True)
    flags = ["--https-cert", tmp_path / "gateway.pem", "--https-key", tmp_path / "gateway.key"]
    path = reasoner.address.removeprefix("unix:") + "2"
    with run_gateway([reasoner.address], flags=[*flags, "--listen", f"unix:{path}"]) as api:
        trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        connection = http.client.HTTPConnection("localhost")
        connection.sock = trust.wrap_socket(
            socket.socket(socket.AF_UNIX), server_hostname="localhost"
        )
        connection.sock.connect(path)
        body = {"model": NAME, "prompt": "a", "max_tokens": 300, "stream": True, "ignore_eos": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        response = connection.getresponse()
        api.process.terminate()
        assert response.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
        connection.close()
        api.process.wait(60)
    assert not reasoner.client.status().groups[0].scheduler
    assert not Path(path).exists()
