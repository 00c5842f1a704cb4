"""From a request to its prompt and grammar, and from a model's tokens to thinking and calls."""

import json
import random
from functools import cache

import jsonschema
import llguidance
import pytest

from stepring import Output, StepringError
from stepring.gateway.choice import WholeChoice
from stepring.gateway.input_threads import GilShare
from stepring.gateway.names import ModelCard
from stepring.gateway.protocol import ChatCompletionRequest
from stepring.v1.worker_pb2 import Spec
from tests.stepring.gateway import tool_support
from tests.stepring.gateway.tool_support import (
    CALL,
    CALL_END,
    CALLS,
    CALLS_END,
    END,
    FAMILIES,
    PLAIN,
    SEP,
    THINK,
    THOUGHT,
    TOOLS,
    WEATHER,
    tokenizer_of,
)
from workers.grammars.translate import to_lark

ASK = {"role": "user", "content": "Rain?"}
CARD = ModelCard("m", "m", 10**6, 10**6, "", 0, eos_token_ids=(END,), thinking_ids=(THINK, THOUGHT))
ROME = '{"city": "R\\"}ö\\\\", "days": 2}'
codec_of = cache(tool_support.codec_of)


class Unpaced(GilShare):
    def call(self, work):
        return work()


def plan(codec, **fields):
    body = json.dumps({"model": "m", "messages": [ASK], "tools": TOOLS} | fields).encode()
    return ChatCompletionRequest.parse(body).plan(codec, CARD, Unpaced(0))


def prompt(codec, **fields):
    return codec.decode(plan(codec, **fields).jobs[0].prompt, skip_special_tokens=False)


def deltas(planned, ids, most, finish_reason="stop"):
    choice, rng = planned.reading.begin(0, planned.jobs[0]), random.Random(0)
    while True:
        count = rng.randint(1, most)
        output, ids = ids[:count], ids[count:]
        yield (delta := choice.take(Output(output, [], None if ids else finish_reason)))
        if delta.finish_reason:
            return


def read(planned, written, finish_reason="stop"):
    """It must be the same however the tokens are cut into outputs."""
    if isinstance(written, str):
        written = planned.reading.codec.encode(written) + [END] * (finish_reason == "stop")
    seen = []
    for most in 1, 10**6:
        whole = WholeChoice(0)
        for delta in deltas(planned, written, most, finish_reason):
            whole.add(delta)
        got = whole.take()
        calls = [(call.name, call.arguments) for call in got.calls]
        seen.append((got.reasoning, got.text, calls, got.finish_reason))
    assert seen[0] == seen[1]
    return seen[0]


def hermes(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


FIRST, SECOND = f'{{"name": "weather", "arguments": {ROME}}}', '{"name":"we","arguments":{}}'
BOTH = [("weather", ROME), ("we", "{}")]


@pytest.mark.parametrize(
    ("family", "written", "text", "calls"),
    [
        ("hermes", f"So.\n\n{hermes(FIRST)}\n{hermes(SECOND)}\n", "So.", BOTH),
        ("hermes", hermes(f'{{"arguments": {ROME}, "name": "weather"}}'), "", BOTH[:1]),
        ("hermes", hermes('{"name": "other"}') + " Done.", " Done.", [("other", "{}")]),
        ("hermes", hermes(FIRST[:-1]) + hermes(SECOND), "", BOTH),
        ("hermes", f"<tool_call>{FIRST}", "", BOTH[:1]),
        ("no tools", f"a <b {hermes(FIRST)}", "a <b", BOTH[:1]),
        (
            "hermes",
            hermes(
                "<function=weather>\n<parameter=city>\n12\n</parameter>\n"
                "<parameter=days>\n2\n</parameter>\n<parameter=x>\nTrue\n</parameter>\n</function>"
            ),
            "",
            [("weather", '{"city": "12", "days": 2, "x": true}')],
        ),
        ("llama3", f'{{"name": "weather", "parameters": {ROME}}}', "", BOTH[:1]),
        ("llama3", '{"type": "function", "name": "we", "parameters": {}}', "", BOTH[1:]),
        ("llama3", f"So.<|python_tag|>{FIRST}", "So.", BOTH[:1]),
        ("mistral list", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "a1b2c3d4e"}}, {SECOND}]', "", BOTH),
        ("mistral", f"So.[TOOL_CALLS]weather[ARGS]{ROME}[TOOL_CALLS]we{{}}", "So.", BOTH),
        ("mistral", "[TOOL_CALLS]we[CALL_ID]a1b2c3d4e[ARGS]{}", "", BOTH[1:]),
        (
            "deepseek v3",
            f"{CALLS}{CALL}function{SEP}weather\n```json\n{ROME}\n```{CALL_END}\n"
            f"{CALL}function{SEP}we\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
            "",
            BOTH,
        ),
        (
            "deepseek v3.1",
            f"So.{CALLS}{CALL}weather{SEP}{ROME}{CALL_END}{CALL}we{SEP}{{}}{CALL_END}{CALLS_END}",
            "So.",
            BOTH,
        ),
    ],
)
def test_calls_as_models_write_them(family, written, text, calls):
    assert read(plan(codec_of(family)), written) == ("", text, calls, "tool_calls")


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_no_call_stays_as_it_was_written(family):
    planned = plan(codec_of(family))
    parts = [*FAMILIES[family][1], "<tool_call>", "<tool_", *'{}[]"\\ \n,;é', '{"name": "x"', "1"]
    texts = ["".join(random.Random(seed).choices(parts, k=8)) for seed in range(25)]
    for text in [*texts, '{"name": "Ada", "parameters": 3} ', " " * 600 + "a"]:
        _, shown, calls, reason = read(planned, text)
        assert calls or (shown, reason) == (text, "stop")


def test_a_bare_object_is_a_call_only_if_it_names_a_tool():
    for text in '{"name": "Ada", "parameters": {"a": 1}} is one', '{"name": "we"}', f"As {FIRST}":
        assert read(plan(codec_of("llama3")), text) == ("", text, [], "stop")


def test_arguments_are_shown_as_they_come():
    codec = codec_of("hermes")
    parts = deltas(plan(codec), [*codec.encode(hermes(FIRST)), END], 1)
    first, *rest = [call for delta in parts for call in delta.calls]
    assert (first.name, first.id[:5]) == ("weather", "call_")
    assert max(len(each.arguments) for each in rest) == len('\\"')
    assert not any(each.id or each.name for each in rest)


def test_a_call_that_is_cut_off_does_not_look_whole():
    planned = plan(codec_of("hermes"))
    cut = ("", "", [("weather", ROME[:-4])])
    assert read(planned, f"<tool_call>{FIRST[:-5]}", "length") == (*cut, "length")
    assert read(planned, f"<tool_call>{FIRST[:-5]}") == (*cut, "stop")
    tagged = "<tool_call><function=weather><parameter=city>a</parameter>"
    assert read(planned, tagged)[2:] == ([("weather", '{"city": "a"')], "stop")


def test_without_parallel_calls_the_answer_ends_at_the_first():
    planned = plan(codec_of("hermes"), parallel_tool_calls=False)
    written = f"{hermes(FIRST)}\n{hermes(SECOND)} and more"
    assert read(planned, written, "length") == ("", "", BOTH[:1], "tool_calls")


@pytest.mark.parametrize(
    ("opening", "written", "expected"),
    [
        ("", "<think>a\nb</think>\n\nYes\nNo", ("a\nb", "Yes", [], "stop")),
        ("<think>", "é</think>Yes", ("é", "Yes", [], "stop")),
        ("<think>", "Endless", ("Endless", "", [], "stop")),
        ("<think></think>", "Yes</think>", ("", "Yes</think>", [], "stop")),
        ("<think><|end|>", "Use <think>", ("", "Use <think>", [], "stop")),
        ("<think>", f"<tool_call>{SECOND}</think><tool_call>{FIRST}", None),
    ],
)
def test_thinking_is_apart_from_the_answer(opening, written, expected):
    codec = codec_of("hermes", FAMILIES["hermes"][0] + opening)
    expected = expected or (f"<tool_call>{SECOND}", "", BOTH[:1], "tool_calls")
    assert read(plan(codec, stop="\n"), written) == expected


def test_only_its_token_ends_the_thinking():
    codec = codec_of("hermes")
    spelled = [id_ for letter in "</think>" for id_ in codec.encode(letter)]
    assert read(plan(codec), [THINK, *spelled, THOUGHT, END]) == ("</think>", "", [], "stop")
    assert plan(codec, stop="</think>").jobs[0].sampling.stop_token_ids == [THOUGHT]


@cache
def vocabulary(family):
    return llguidance.LLTokenizer(tokenizer_of(family).to_str(), eos_token=END)


def matcher(family, planned):
    grammar = to_lark(planned.jobs[0].sampling.grammar, Spec())
    made = llguidance.LLMatcher(vocabulary(family), grammar, log_level=0)
    assert not made.is_error(), made.get_error()
    return made


def allows(family, planned, text):
    walk = matcher(family, planned)
    return walk.consume_tokens(codec_of(family).encode(text)) and walk.is_accepting()


def draw(walk, rng):
    """Any output that the grammar allows."""
    ids = []
    while END not in ids[-1:]:
        ids.append(rng.choice([id_ for id_, bias in enumerate(walk.compute_logit_bias()) if bias]))
        assert walk.consume_token(ids[-1]), walk.get_error()
    return ids


ONLY_WE = {"type": "function", "function": {"name": "we"}}


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [ONLY_WE]}}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("fields", "names", "has_several"),
    [
        ({"tool_choice": "required", "stop": ['"', "}"]}, {"weather", "we"}, True),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "we"}, False),
        ({"tool_choice": ONLY_WE}, {"we"}, False),
        ({"tool_choice": allowed("required")}, {"we"}, True),
    ],
)
def test_whatever_the_grammar_allows_is_read_as_calls(family, fields, names, has_several):
    planned, answers = plan(codec_of(family), **fields), []
    start, rng = matcher(family, planned), random.Random(1)
    for _ in range(8):
        _, text, calls, reason = read(planned, draw(start.deep_copy(), rng))
        assert (text, reason) == ("", "tool_calls")
        answers.append(calls)
    for name, arguments in (call for calls in answers for call in calls):
        schema = WEATHER["function"]["parameters"] if name == "weather" else {}
        jsonschema.validate(json.loads(arguments), schema | {"additionalProperties": False})
    assert {name for calls in answers for name, _ in calls} == names
    assert (max(map(len, answers)) > 1) == (has_several and family not in ("llama3", "no tools"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_may_choose_is_bound_once_it_calls(family):
    codec, strict = codec_of(family), WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    form = plan(codec).reading.calls.form
    good, bad = (form.write([("weather", each)]) for each in (ROME, '{"city": 1}'))
    assert plan(codec).jobs[0].sampling.HasField("grammar") == (family == "no tools")

    planned = plan(codec, tools=[strict])
    texts = "It is <b>{dry}</b>.", good, "" if form.is_bare else f"So.\n{good}", bad
    assert [allows(family, planned, each) for each in texts] == [
        True,
        True,
        not form.is_bare,
        False,
    ]
    assert not allows(family, plan(codec, tool_choice=allowed("auto")), good)

    schema = {"type": "object", "properties": {"name": {"enum": ["sun"]}}, "required": ["name"]}
    format_ = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    planned = plan(codec, response_format=format_)
    texts = '{"name": "sun"}', good, "Dry.", bad
    assert [allows(family, planned, each) for each in texts] == [True, True, False, False]


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}

    def planned(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
        tool["function"]["strict"] = strict
        return plan(codec_of("hermes"), tools=[tool], tool_choice="required")

    assert allows("hermes", planned(False), hermes('{"name": "f", "arguments": {"a": [1]}}'))
    with pytest.raises(AssertionError, match="uniqueItems"):
        matcher("hermes", planned(True))


def test_no_stop_token_ends_a_required_call():
    codec = codec_of("mistral")
    ids = [*codec.encode('"[ARGS]'), END]
    planned = plan(codec, tool_choice="required", stop="</think>", stop_token_ids=ids)
    assert planned.jobs[0].sampling.stop_token_ids == [END]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)\d*$", "maxLength": 2}, '"12"', '"123"'),
        ({"items": {"anyOf": [{"type": "string", "pattern": r"\ba"}]}}, '["a"]', "[1]"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 5}, "-7", "6"),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, "1.5", "-1"),
        ({"properties": {"pattern": {"pattern": "^a$"}}}, '{"pattern": "a"}', '{"pattern": "b"}'),
        (
            {"type": "object", "patternProperties": {"^(?!a)": {}}, "additionalProperties": False},
            '{"b": 1}',
            "1",
        ),
    ],
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(schema, good, bad):
    function = {"name": "f", "parameters": {"properties": {"a": schema}}}
    tools = [{"type": "function", "function": function}]
    planned = plan(codec_of("hermes"), tools=tools, tool_choice="required")
    calls = (hermes(f'{{"name": "f", "arguments": {{"a": {each}}}}}') for each in (good, bad))
    assert [allows("hermes", planned, each) for each in calls] == [True, False]


def call(id_, name, arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


CHAT = [
    ASK,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [call("call_1", "weather", ROME), call("call_2", "we", "")],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Wet."}]},
    {"role": "tool", "tool_call_id": "call_2", "content": "Us."},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_shown_its_tools_and_its_calls_as_it_writes_them(family):
    codec = codec_of(family)
    text, form = prompt(codec, messages=CHAT), plan(codec).reading.calls.form
    assert text.count("Today's weather.") == 1
    turns = [form.write(BOTH[:1]), "Wet.", form.write(BOTH[1:])] if form.is_bare else []
    order = [text.index(each) for each in [*(turns or [form.write(BOTH), "Wet."]), "Us."]]
    assert order == sorted(order)

    without = plan(codec, messages=CHAT, tool_choice="none")
    assert "Today's" not in codec.decode(without.jobs[0].prompt)
    assert [list(each.token_ids) for each in without.jobs[0].sampling.bad_words] == [
        codec.encode(marker) for marker in FAMILIES[family][1][:1]
    ]


def test_a_template_that_knows_no_tools_gets_only_the_roles_that_it_knows():
    in_turns = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
    )
    text = prompt(codec_of("no tools", in_turns + PLAIN), messages=[*CHAT, ASK])
    assert text.startswith("<user>You can call these tools.")
    results = "<tool_response>\nWet.\n</tool_response>\n<tool_response>\nUs.\n</tool_response>"
    assert text.endswith(f"<user>{results}\nRain?\n<assistant>")

    system = {"role": "system", "content": "Be brief."}
    text = prompt(codec_of("no tools"), messages=[system, ASK])
    assert text.startswith("<system>Be brief.\n\nYou can call")


def test_a_malformed_call_does_not_end_a_chat():
    made = {"role": "assistant", "tool_calls": [call("a", "weather", '{"city": ')]}
    assert '{\\"city\\": ' in prompt(codec_of("hermes"), messages=[ASK, made])


def test_arguments_count_towards_what_a_body_may_have():
    calls = [call("a", "we", '"'), *[call("a", "we", "[" + "[]," * 100_000 + "0]")] * 3]
    with pytest.raises(StepringError, match="the calls' JSON has more than the limit of"):
        plan(codec_of("hermes"), messages=[{"role": "assistant", "tool_calls": calls}])


def test_many_choices_cannot_multiply_a_large_grammar():
    fields = {"tools": [], "structured_outputs": {"regex": "a" * 200_000}}
    assert len(plan(codec_of("hermes"), n=8, **fields).jobs) == 8
    with pytest.raises(StepringError, match="n: 128 choices with 2000"):
        plan(codec_of("hermes"), n=128, **fields)
