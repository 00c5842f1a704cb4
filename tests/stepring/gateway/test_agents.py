"""What agents and evaluations send, to a reasoning model whose template knows tools."""

import json
import re

import jsonschema
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from tests.daemon import run_daemon
from tests.reference import Reference
from tests.stepring.gateway.support import NAME, run_gateway
from tests.stepring.gateway.tool_support import FAMILIES, TOOLS, WE, WEATHER
from tests.thinking import END_OF_TURN, START, STOP, encode, reasoning_checkpoint

ASK = [{"role": "user", "content": "Rain?"}]
SCHEMA = WEATHER["function"]["parameters"] | {"additionalProperties": False}
CALL, CALL_END = 515, 516
# The model is random. It thinks only if it is made to, and ends as soon as it may.
PLAIN = {START: -100, END_OF_TURN: 100}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = reasoning_checkpoint(tmp_path_factory.mktemp("agent"), max_position_embeddings=2048)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(FAMILIES["hermes"][0])
    return folder


@pytest.fixture(scope="module")
def daemon(folder, target):
    settings = {"kv_blocks": 256, "block_size": 16, "max_step_tokens": 64, **target}
    with run_daemon(folder, model_name=NAME, early_stopping_text="OK</think>\n", **settings) as d:
        yield d


@pytest.fixture(scope="module")
def api(daemon):
    with run_gateway([daemon.address]) as api:
        yield api


def calls(choice):
    made = choice.message.tool_calls
    return [(each.function.name, json.loads(each.function.arguments)) for each in made]


def test_a_required_call_whole_and_as_the_client_joins_its_stream(api):
    options = {"tools": TOOLS, "tool_choice": "required", "logit_bias": PLAIN, "n": 4, "seed": 1}
    options |= {"model": NAME, "messages": ASK, "max_completion_tokens": 200}
    whole = api.openai.chat.completions.create(**options).choices
    with api.openai.chat.completions.stream(**options) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        joined = stream.get_final_completion().choices
    assert list(map(calls, joined)) == list(map(calls, whole))
    for choice in [*whole, *joined]:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        [(name, arguments)] = calls(choice)
        jsonschema.validate(arguments, SCHEMA if name == "weather" else {"const": {}})
    assert len({choice.message.tool_calls[0].id for choice in whole}) == 4

    # A gateway that is behind joins the pieces, so how many follow the first is up to the machine.
    for index in range(4):
        own = (chunk.delta.tool_calls or () for chunk in chunks if chunk.index == index)
        first, *rest = [piece.to_dict() for pieces in own for piece in pieces]
        assert (first.keys(), first["type"]) == ({"index", "id", "type", "function"}, "function")
        for each in rest:
            assert (each.keys(), *each["function"]) == ({"index", "function"}, "arguments")


def test_parallel_calls_and_their_results(api):
    options = {
        "tools": [WE],
        "tool_choice": "required",
        "logit_bias": {START: -100, END_OF_TURN: -100},
    }
    choice = api.chat(ASK, 2 * 35 + 1, **options).choices[0]
    assert (calls(choice), choice.finish_reason) == ([("we", {})] * 2, "length")
    for one in {"parallel_tool_calls": False}, {"tool_choice": WE}:
        assert calls(api.chat(ASK, 200, **options | one).choices[0]) == [("we", {})]

    made = choice.message.tool_calls
    results = [{"role": "tool", "tool_call_id": each.id, "content": "Us."} for each in made]
    answer = api.chat([*ASK, choice.message, *results], 3, tools=[WE], logit_bias={300: 100})
    assert answer.choices[0].message.to_dict() == {
        "role": "assistant",
        "content": " w300" * 3,
        "refusal": None,
    }


def test_a_strict_tool_that_the_model_chooses_and_one_that_it_may_not(api):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    options = {"tools": [strict], "logit_bias": {CALL: 100}, "parallel_tool_calls": False}
    [(name, arguments)] = calls(api.chat(ASK, 200, **options).choices[0])
    assert name == "weather"
    jsonschema.validate(arguments, SCHEMA)
    choice = api.chat(ASK, 5, tool_choice="none", logprobs=True, **options).choices[0]
    assert not choice.message.tool_calls
    assert "<tool_call>" not in [each.token for each in choice.logprobs.content]


def test_the_format_holds_after_the_thinking_and_through_a_fault(api, daemon):
    format_ = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
    options = {"response_format": format_, "logit_bias": {START: 100, STOP: -100, END_OF_TURN: 50}}
    options["extra_body"] = {"thinking_budget": 200}
    answer = api.chat(ASK, 900, **options)
    message = answer.choices[0].message
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert message.reasoning == message.reasoning_content
    assert re.fullmatch("(<think>)+OK", message.reasoning)
    assert answer.usage.completion_tokens_details.reasoning_tokens > 200

    worker = psutil.Process(daemon.worker_pids[0])
    stream = api.chat(ASK, 900, stream=True, **options)
    first = next(stream)
    worker.kill()
    deltas = [chunk.choices[0].delta for chunk in [first, *stream]]
    assert "".join(getattr(each, "reasoning", "") for each in deltas) == message.reasoning
    assert "".join(each.content for each in deltas) == message.content
    daemon.wait_recovered()


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": " [a-c]{3} ,"}, " [a-c]{3} ,"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, r"a\db"),
        ({"json": '{"const": [1, 2]}', "disable_any_whitespace": True}, r"\[1,2\]"),
        ({"json": {"type": "boolean"}}, r"\s*(true|false)\s*"),
    ],
)
def test_structured_outputs(api, outputs, pattern):
    choice = api.complete("<think>", 99, extra_body={"structured_outputs": outputs}).choices[0]
    assert re.fullmatch(pattern, choice.text)
    assert choice.finish_reason == "stop"


def test_any_json_object(api, folder):
    bias = PLAIN | dict.fromkeys(encode(folder, "}"), 50)
    answer = api.chat(ASK, 99, response_format={"type": "json_object"}, logit_bias=bias)
    assert json.loads(answer.choices[0].message.content) == {}


def test_a_wrong_schema_is_refused_under_its_own_name(api):
    wrong = {"type": "object", "properties": {"a": {"type": "number?"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": wrong}}
    for param, options in (
        (
            "response_format",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": wrong}}},
        ),
        ("tools", {"tools": [tool], "tool_choice": "required"}),
        ("structured_outputs", {"extra_body": {"structured_outputs": {"json": wrong}}}),
    ):
        with pytest.raises(openai.BadRequestError, match=r"number\?") as caught:
            api.chat(ASK, 9, stream=True, n=2, **options)
        assert caught.value.param == param


def test_echo_has_transformers_logprobs_of_the_prompt(api, folder):
    text = "Grüße<tool_call> and more than one step's worth of tokens. " * 2
    ids = encode(folder, text)
    expected = Reference(folder).logits(ids).log_softmax(-1)
    scores = [None, *(float(row[id_]) for row, id_ in zip(expected, ids[1:], strict=False))]
    options = {"echo": True, "logprobs": 2, "logit_bias": {300: 100}}
    for prompt, count in (text, 0), (ids, 0), (text, 2):  # the later ones find it cached
        answer = api.complete(prompt, count, **options)
        [choice] = answer.choices
        assert (choice.text, choice.finish_reason) == (text + " w300" * count, "length")
        assert answer.usage.completion_tokens == count
        got = choice.logprobs
        assert len(got.tokens) == len(ids) + count
        assert got.token_logprobs[: len(ids)] == pytest.approx(scores, abs=1e-3)
        assert got.top_logprobs[0] is None
        best = [max(each.values()) for each in got.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(expected[:-1].amax(-1).tolist(), abs=1e-3)
        for token, offset in zip(got.tokens, got.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    parts = [chunk.choices[0] for chunk in api.complete(text, 2, stream=True, **options)]
    assert "".join(each.text for each in parts) == choice.text
    assert [offset for each in parts for offset in each.logprobs.text_offset] == got.text_offset
    batch = api.complete(["a", "b"], 0, echo=True, n=2).choices
    assert [each.text for each in batch] == ["a", "a", "b", "b"]
