"""What a body may cost before it is refused or has become tokens."""

import asyncio
import json
import random
import threading
from contextlib import ExitStack

import jinja2
import pydantic
import pytest
from starlette.requests import Request

from stepring import StepringError, TextCodec
from stepring.chat_template import ChatTemplates
from stepring.gateway import body, input_threads, prompts
from stepring.gateway.fields import refused
from stepring.gateway.http import MAX_MESSAGE_CHARACTERS, error_response
from stepring.gateway.input_threads import SMALL_BODY_BYTES, GilShare, InputThreads
from stepring.gateway.names import ModelCard
from stepring.gateway.protocol import ChatCompletionRequest, CompletionRequest
from stepring.gateway.tokenizing import MAX_TOKENS, DetokenizeRequest, TokenizeRequest
from stepring.v1 import executor_pb2 as pb
from stepring.v1.executor_pb2 import Tokenizer

HELLO = {"role": "user", "content": "Hello"}


class CountingCodec(TextCodec):
    characters = 0

    def encode(self, text, add_special_tokens=True):
        self.characters += len(text)
        return super().encode(text, add_special_tokens)


@pytest.fixture
def codec(tiny_llama):
    return CountingCodec(pb.Tokenizer(tokenizer_json=(tiny_llama / "tokenizer.json").read_text()))


def chat(**fields):
    return json.dumps({"model": "m", "messages": [HELLO]} | fields).encode()


@pytest.mark.parametrize("letter", ["a", " ", "🙂"])
def test_a_prompt_that_cannot_fit_is_not_tokenized_to_its_end(codec, letter):
    with pytest.raises(StepringError, match="maximum context length is 4096"):
        prompts.tokenize(["fits", letter * 4_000_000], codec, 4096, "prompt")
    assert codec.characters == prompts.PIECE_CHARACTERS


def test_a_prompt_that_is_counted_in_pieces_still_fits_to_the_last_token(codec, monkeypatch):
    monkeypatch.setattr(prompts, "USUAL_TOKEN_BYTES", 0)
    monkeypatch.setattr(prompts, "PIECE_CHARACTERS", 100)
    text = "Grüße, 世界 " * 100
    ids = codec.encode(text)
    assert prompts.tokenize([text], codec, len(ids), "prompt") == [ids]
    with pytest.raises(StepringError, match=f"asks for {len(ids)} in the prompt"):
        prompts.tokenize([text], codec, len(ids) - 1, "prompt")


def test_the_tokenizer_s_routes_have_a_limit_too(codec):
    card, share = ModelCard("m", "m", 4096, 4096, "", 0, vocab_size=512), GilShare(60)
    for shape, fields in (
        (TokenizeRequest, {"prompt": "a" * 4_000_000}),
        (DetokenizeRequest, {"tokens": [0] * (MAX_TOKENS + 1)}),
    ):
        with pytest.raises(StepringError, match=f"more than the limit of {MAX_TOKENS} tokens"):
            shape.parse(json.dumps(fields).encode()).answer(codec, card, share)
    assert codec.characters < 2 * MAX_TOKENS


def test_more_messages_than_tokens_are_refused_unread():
    with pytest.raises(StepringError, match="is 4096 tokens, and this asks for 4097 messages"):
        ChatCompletionRequest.parse(chat(messages=[0] * 4097), 4096)
    assert len(ChatCompletionRequest.parse(chat(messages=[HELLO] * 8), 8).messages) == 8


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": [HELLO] * 110_000}, "values that are not integers"),
        ({"prompt": ["a"] * 800_000}, "values that are not integers"),
        ({"prompt": [1.5] * 300_000}, "values that are not integers"),
        ({"prompt": "\n" * (body.MAX_SYNTAX // 2)}, "bytes .* each escape"),
        ({"prompt": [0] * (body.MAX_VALUES + 1)}, "values$"),
        ({"prompt": [10**100] * 90_000}, "bytes outside of strings"),
    ],
)
def test_a_body_with_too_much_in_it_is_refused_unparsed(fields, limit):
    not_json = json.dumps(fields).encode().replace(b"{", b"?", 1)
    with pytest.raises(StepringError, match=rf"limit of \d+ {limit}"):
        body.parse_json(not_json)


def test_what_is_inside_of_strings_is_not_counted(monkeypatch):
    for rng in map(random.Random, range(200)):
        texts = ["".join(rng.choices('\\\\""[{,a', k=rng.randrange(12))) for _ in range(9)]
        data = json.dumps(texts).encode()
        monkeypatch.setattr(body, "SCAN_BYTES", rng.randint(1, 9))
        monkeypatch.setattr(body, "MAX_VALUES", 9)
        monkeypatch.setattr(body, "MAX_OBJECTS", 10)
        assert body.parse_json(data) == texts
        monkeypatch.setattr(body, "MAX_OBJECTS", 9)
        with pytest.raises(StepringError, match="limit of 9 values that are not"):
            body.parse_json(data)


@pytest.mark.parametrize("token", ["x" * 257, ["x" * 257], {"x": "x" * 257}, 10**257])
def test_a_variable_that_templates_repeat_for_each_message_must_be_short(token):
    fine = {"eos_token": "x" * 256, "bos_token": None, "documents": ["x" * 10_000]}
    assert ChatCompletionRequest.parse(chat(chat_template_kwargs=fine)).chat_template_kwargs == fine
    with pytest.raises(StepringError, match="eos_token must be a text of at most 256 characters"):
        ChatCompletionRequest.parse(chat(chat_template_kwargs={"eos_token": token}))


def test_a_chat_is_not_rendered_past_the_limit():
    templates = ChatTemplates(Tokenizer(chat_template="{% for m in messages %}{{ a }}{% endfor %}"))
    assert templates.render([{}] * 3, {"a": "x"}) == "xxx"
    with pytest.raises(jinja2.TemplateError, match="a text of over"):
        templates.render([{}] * 100, {"a": "x" * 1_000_000})


def test_many_wrong_fields_make_one_error():
    fields = {f"k{number}": 1 for number in range(1000)} | {"stop": [0] * 16}
    with pytest.raises(pydantic.ValidationError) as caught:
        CompletionRequest.model_validate({"model": "m", "prompt": "a"} | fields)
    assert [each["loc"] for each in caught.value.errors()] == [("stop", 0), ("k0",)]


def test_an_error_quotes_little():
    answer = json.loads(error_response(refused("messages", "a" * 4_000_000)).body)
    assert len(answer["error"]["message"]) == MAX_MESSAGE_CHARACTERS


def test_fields_that_change_nothing_are_taken():
    fields = {
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": "flex",
        "safety_identifier": "someone",
        "prompt_cache_key": "key",
        "metadata": {"a": "b"},
        "skip_special_tokens": True,
    }
    fields |= {"response_format": {"type": "text"}, "logit_bias": {}, "min_tokens": 0}
    assert dict(ChatCompletionRequest.parse(chat(**fields))) == dict(
        ChatCompletionRequest.parse(chat())
    )
    for name, value in ("functions", [{}]), ("store", True), ("echo", True):
        with pytest.raises(StepringError, match=f"{name}: stepring does not support it"):
            ChatCompletionRequest.parse(chat(**{name: value}))


def endless():
    while True:
        try:  # noqa: SIM105
            len("as a template may")
        except Exception:
            pass


def test_python_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(input_threads, "MAX_SECONDS", 0.01)
    with pytest.raises(StepringError, match=r"took over 0\.01 CPU seconds"):
        asyncio.run(InputThreads().run(lambda share: share.call(endless), 1))


def test_python_that_is_stopped_leaves_no_lock_held():
    lock, share = threading.Lock(), GilShare(60)

    def work():
        with lock:
            share.is_wanted = False
        endless()

    with pytest.raises(input_threads._Stopped):
        share.call(work)
    assert not lock.locked()


def test_slow_requests_hold_up_no_small_one_and_end_with_their_clients(monkeypatch):
    monkeypatch.setattr(input_threads, "SMALL_SECONDS", 0.005)
    monkeypatch.setattr(input_threads, "MAX_SECONDS", 10**6)
    running = set()

    def slow(share):
        running.add(threading.current_thread())
        try:
            share.call(endless)
        finally:
            running.remove(threading.current_thread())

    async def run():
        threads = InputThreads()
        tasks = [asyncio.create_task(threads.run(slow, 1)) for _ in range(10)]
        await asyncio.sleep(0)
        async with asyncio.timeout(60):
            assert await threads.run(lambda share: share.call(lambda: len("abc")), 1) == 3
            assert running
            assert not any(task.done() for task in tasks)
            for task in tasks:
                task.cancel()
            while running:  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    asyncio.run(run())


def test_past_a_budget_large_bodies_are_read_one_at_a_time(monkeypatch):
    monkeypatch.setattr(body, "HELD_BYTES", 30 * SMALL_BODY_BYTES)

    def request(parts):
        messages = [{"more_body": bool(left)} for left in range(parts)]

        async def receive():
            return {"type": "http.request", "body": bytes(SMALL_BODY_BYTES), **messages.pop()}

        return Request({"type": "http", "headers": []}, receive)

    async def run():
        bodies = body.Bodies(10 * SMALL_BODY_BYTES)
        with ExitStack() as stack:
            large = [stack.enter_context(bodies.new()) for _ in range(8)]
            reads = [asyncio.create_task(each.read(request(10))) for each in large]
            await asyncio.sleep(0)
            assert sum(each.done() for each in reads) == 4
            await stack.enter_context(bodies.new()).read(request(1))
            for each, read in zip(large, reads, strict=True):
                await asyncio.wait_for(read, 60)
                assert len(each.data) == bodies.max_bytes
                each.discard()
        assert (bodies.held_bytes, bodies.overdraft.locked()) == (0, False)

    asyncio.run(run())
