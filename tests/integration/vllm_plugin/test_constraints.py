"""Grammars, rules for tokens, prompt logprobs and thinking budgets under vLLM's engine."""

import json
import re
import threading

import jsonschema
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from stepring import Client
from tests.daemon import run_daemon
from tests.integration.vllm_plugin.support import (
    TINY,
    added,
    assert_logprobs,
    finish,
    generate,
    greedy,
    prompt,
    start_request,
    tokens,
)
from tests.integration.vllm_plugin_support import run_engine
from tests.reference import Reference
from tests.thinking import (
    END_OF_TURN,
    START,
    STOP,
    TEXT,
    assert_cut_at,
    encode,
    reasoning_checkpoint,
)

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "M"]}},
    "required": ["ok", "size"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"))


@pytest.fixture(scope="module")
def daemon(model):
    with run_daemon(model, overlap=True, early_stopping_text=TEXT, **TINY) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture
def llm(model, daemon):
    with run_engine(model, daemon.address) as llm:
        yield llm


def constrained(options=None, **kind):
    structured = StructuredOutputsParams(**kind)
    return SamplingParams(seed=1, max_tokens=150, structured_outputs=structured, **options or {})


def test_every_kind_of_grammar(llm):
    tag = {
        "type": "tag",
        "begin": "<a>",
        "content": {"type": "regex", "pattern": "[xy]"},
        "end": ".",
    }
    compact = {"disable_any_whitespace": True, "disable_additional_properties": True}
    closing = {"logit_bias": {llm.get_tokenizer().convert_tokens_to_ids("}"): 100}}
    cases = {
        r'\s*\{"ok":(true|false),"size":"[SM]"\}': constrained(json=SCHEMA, **compact),
        r"\s*\{\}": constrained(closing, json_object=True),
        r"\d{5}": constrained(regex="[0-9]{5}"),
        r"yes|no": constrained({"ignore_eos": True, "min_tokens": 9}, choice=["yes", "no"]),
        r"a[bc]d": constrained(grammar='root ::= "a" ("b" | "c") "d"'),
        r"e[fg]": constrained(grammar='start: "e" X\nX: "f" | "g"'),
        r"<a>[xy]\.": constrained(
            structural_tag=json.dumps({"type": "structural_tag", "format": tag})
        ),
    }
    results = generate(llm, [prompt(20)] * len(cases), list(cases.values()))
    for pattern, result in zip(cases, results, strict=True):
        (output,) = result.outputs
        assert output.finish_reason == "stop", output.stop_reason
        assert output.token_ids[-1] == END_OF_TURN
        assert re.fullmatch(pattern, llm.get_tokenizer().decode(output.token_ids[:-1]))
    jsonschema.validate(json.loads(results[0].outputs[0].text), SCHEMA)


def test_a_bad_request_fails_alone_though_others_share_its_blocks(llm, reference):
    dead_end = constrained({"allowed_token_ids": encode_of(llm, "a")}, regex="aab")
    cases = {
        "logit_bias": greedy(4, logit_bias={1: 500}),
        "regex": constrained(regex="(unclosed"),
        "json_schema": constrained(json="{not JSON"),
        "sampling.": dead_end,
    }
    *bad, good = generate(llm, [prompt(20)] * 5, [*cases.values(), greedy(8, ignore_eos=True)])
    for words, result in zip(cases, bad, strict=True):
        assert result.outputs[0].finish_reason == "error"
        assert re.match(f"invalid request: .*{words}", result.outputs[0].stop_reason)
    assert len(good.outputs[0].token_ids) == 8
    reference.assert_greedy(prompt(20), good.outputs[0].token_ids)


def encode_of(llm, text):
    return llm.get_tokenizer().encode(text)


def test_a_slow_grammar_holds_up_no_other_request(llm, monkeypatch):
    compile_grammar, gate = Client.compile_grammar, threading.Event()

    def slowly(client, grammar):
        assert gate.wait(60) if grammar.regex == "slow" else True
        return compile_grammar(client, grammar)

    monkeypatch.setattr(Client, "compile_grammar", slowly)
    for name in "slow", "quick":
        start_request(llm, name, prompt(5), constrained(regex=name))
    while not (ended := llm.llm_engine.step()):
        pass
    gate.set()
    assert [each.outputs[0].text for each in ended] == ["quick"]
    assert finish(llm)["slow"].outputs[0].text == "slow"


def test_rules_for_tokens(llm, reference):
    a, b, c = encode_of(llm, "abc")
    params = greedy(
        30,
        allowed_token_ids=[a, b, c, END_OF_TURN],
        logit_bias={END_OF_TURN: 50, a: 1.5},
        min_tokens=20,
        bad_words=["aa", "bc"],
    )
    (output,) = tokens(llm, [prompt(9)], params)
    assert output[20:] == [END_OF_TURN]
    logits = reference.logits(prompt(9) + output)[8:]
    for before, token, scores in zip([None, *output], output[:20], logits, strict=False):
        scores[a] += 1.5
        left = [each for each in (a, b, c) if (before, each) not in ((a, a), (b, c))]
        assert token == left[torch.argmax(scores[left])]


def test_prompt_logprobs_with_chunks_hits_and_preemption(llm, reference, sent):
    prompts = [prompt(70), prompt(70), prompt(1), prompt(60, 1), prompt(33, 2)]
    counts = [2, 0, 1, 20, None]
    tokens(llm, prompts[:1], greedy(1))
    params = [greedy(50, prompt_logprobs=count, ignore_eos=True) for count in counts]
    params[1].skip_reading_prefix_cache = False
    for token_ids, count, result in zip(
        prompts, counts, generate(llm, prompts, params), strict=True
    ):
        if count is None:
            assert result.prompt_logprobs is None
            continue
        first, *rest = result.prompt_logprobs
        assert (first, len(rest)) == (None, len(token_ids) - 1)
        if rest:
            assert_logprobs(reference, token_ids, rest, count)
    resumed = [new for new in added(sent) if len(new.token_ids) > new.prompt_length]
    assert resumed
    assert not any(new.sampling.HasField("prompt_logprobs") for new in resumed)


def test_a_thinking_budget(llm, model, reference):
    thinking = [*prompt(9), START]
    (output,) = tokens(llm, [thinking], greedy(20, thinking_token_budget=4, ignore_eos=True))
    assert_cut_at(4, reference, thinking, output, encode(model, TEXT))


def test_a_grammar_waits_for_the_thinking_only_under_a_reasoning_parser(model, daemon):
    thinking, params = [*prompt(9), START], constrained({"thinking_token_budget": 4}, regex="done")
    with run_engine(model, daemon.address) as llm:
        assert generate(llm, [thinking], params)[0].outputs[0].text == "done"
    with run_engine(model, daemon.address, reasoning_parser="qwen3") as llm:
        (output,) = tokens(llm, [thinking], params)
        assert output.index(STOP) >= 4
        assert llm.get_tokenizer().decode(output[output.index(STOP) + 1 : -1]).strip() == "done"
