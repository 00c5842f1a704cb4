"""Grammars as constraints, with a tokenizer and no model."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from tests.checkpoints import smollm2
from tests.schemas import is_valid, random_schema
from tests.tokenizer_files import CORPUS, byte_level
from tests.workers.constraints.support import constrained, words
from tests.workers.sampling.support import sample
from workers.engine.sampling_checks import check_sampling
from workers.errors import Refusal
from workers.grammars import cache, matchers
from workers.grammars.translate import to_lark
from workers.resolver.vocabulary import describe
from workers.sequence import DEAD_END

TOKENIZER = TokenizersBackend(tokenizer_object=byte_level())
TOKENIZER.add_tokens(["<think>", "</think>", "<call>", "</call>", "<|channel|>", "[NEW] x"])
START, STOP, CALL, END = TOKENIZER.convert_tokens_to_ids(
    ["<think>", "</think>", "<call>", "<|end|>"]
)
SIZE = len(TOKENIZER) + 5


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def spec_with(**fields):
    vocabulary = describe(TOKENIZER, SIZE, [END])
    fields = {"limits": pb.Limits(max_grammar_token_seconds=1)} | fields
    return Spec(vocab_size=SIZE, vocabulary=vocabulary, eos_token_ids=[END], **fields)


PLAIN = spec_with()
REASONING = spec_with(
    thinking=pb.Thinking(
        start_token_id=START, stop_token_id=STOP, early_stop_token_ids=encode("OK</think>\n")
    )
)


def asking(grammar, spec=PLAIN, **options):
    grammar = pb.Grammar(**grammar)
    compiled = matchers.seal(to_lark(grammar, spec), spec.vocabulary)
    grammar = pb.Grammar(compiled=compiled, includes_thinking=grammar.includes_thinking)
    return pb.Sampling(grammar=grammar, **options)


def may_say(text, grammar, spec=PLAIN, prompt="q", **options):
    """And then stop."""
    token_ids = encode(prompt)
    owner = constrained(spec, token_ids, len(token_ids), asking(grammar, spec, **options))
    for token in [*encode(text), END]:
        [ruling] = owner.constraints.rulings(token_ids)
        assert ruling, owner.constraints.dead_end
        if not (token in ruling.allowed if ruling.forced is None else token == ruling.forced):
            return False
        token_ids.append(token)
    return True


def tag(format):
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": format})}


def tagged(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


INTEGER = {"type": "integer"}
JSON, TEXT = {"type": "json_schema", "json_schema": INTEGER}, {"type": "any_text"}
CALLS = [tagged("<call>f", JSON, "</call>"), tagged("<call>g", TEXT, "\n</call>")]
STRUCTURES = {
    "structures": [{"begin": f"<fn={name}>", "schema": INTEGER, "end": "</fn>"} for name in "fg"],
    "triggers": ["<fn="],
}
KINDS = [
    ({"json_object": True}, ['{"a": [1, {}]}', "{}"], ["[]", '{"a":  1}', "{", "{} ", "\n{}"]),
    ({"json_object": True, "compact_json": True}, ['{"a":1,"b":2}'], ['{"a": 1}']),
    ({"json_schema": "true"}, ["1", '"[NEW] x"', '"世界 🙂"'], ["x", '"<call>"', '"<|end|>"']),
    ({"regex": r"\d{2}/[a-c]+"}, ["12/abc"], ["12/", "12/d", "١٢/a"]),
    ({"regex": ""}, [""], ["a"]),
    ({"choice": {"texts": ["a", 'a "b"\n', "", "é\x7f"]}}, ["a", 'a "b"\n', "", "é\x7f"], ["a "]),
    ({"context_free": 'root ::= "(" root ")" | [0-9]+'}, ["((42))"], ["((42)", "()"]),
    ({"context_free": '?start: "a ::= " b\n?b: "x" | "y"'}, ["a ::= y"], ["a ::= z"]),
    ({"context_free": f"start: <[{CALL}]> %json {{}}"}, ["<call>[ ]"], ["[]", "<call>"]),
    (
        {"structural_tag": json.dumps(STRUCTURES)},
        ["", "so <f", "a<fn=f>1</fn> and <fn=g>2</fn>."],
        ["<fn=h>1</fn>", "<fn=f>x</fn>", "a<fn=f>1", "<fn="],
    ),
    (
        tag({"type": "triggered_tags", "triggers": ["<call>"], "tags": CALLS, "excludes": ["no"]}),
        ["hi", "a<|channel|>b<call>f1</call><call>g x\ny\n</call>c"],
        ["<call>h", "<call>f1", "oh no", "<call>gx</call>"],
    ),
    (
        tag(
            {
                "type": "triggered_tags",
                "triggers": ["<|channel|>to="],
                "tags": [tagged("<|channel|>to=f", JSON, ";")],
            }
        ),
        ["<|channel|>final<call>x", "a<|channel|>to=f1;<|channel|>top"],
        ["<|channel|>to=g"],
    ),
    (
        tag({"type": "tags_with_separator", "tags": CALLS, "separator": ",", "at_least_one": True}),
        ["<call>f1</call>,<call>f2</call>"],
        ["", "<call>f1</call><call>f2</call>"],
    ),
    (
        tag(
            {
                "type": "sequence",
                "elements": [
                    TEXT,
                    {"type": "const_string", "value": "=>"},
                    {"type": "repeat", "min": 1, "max": 2, "content": tagged("[", TEXT, "]")},
                    {"type": "optional", "content": {"type": "regex", "pattern": "!+"}},
                ],
            }
        ),
        ["a = b=>[x]", "=>[][y]!!"],
        ["a", "=>", "=>[][][]", "=>[x]y]"],
    ),
]


@pytest.mark.parametrize(("grammar", "good", "bad"), KINDS)
def test_each_kind_allows_its_texts_and_no_others(grammar, good, bad):
    assert [text for text in good + bad if may_say(text, grammar)] == good


@pytest.mark.parametrize(
    ("prompt", "options", "good", "bad"),
    [
        ("q", {}, ["7", "<think>a</think>\n\n7"], ["a", "<think>7", "7<think>", "<think></think>"]),
        ("q<think>\n", {}, ["a</think>7"], ["7"]),
        ("q<think></think>", {}, ["7"], ["<think></think>7"]),
        ("<think></think>a<|end|>q", {}, ["<think></think>7"], ["a"]),
        ("q", {"thinking_budget": 1}, ["<think>aOK</think>\n7", "7"], ["<think>ab</think>7"]),
    ],
)
def test_a_grammar_starts_after_the_thinking(prompt, options, good, bad):
    grammar = {"json_schema": json.dumps(INTEGER)}
    assert [t for t in good + bad if may_say(t, grammar, REASONING, prompt, **options)] == good


def test_a_grammar_may_include_the_thinking():
    grammar = {"regex": "a", "includes_thinking": True}
    assert may_say("a", grammar, REASONING, "q<think>")
    assert not may_say("<think></think>a", grammar, REASONING)


def test_drafts_and_resumes_change_no_token_and_every_answer_is_valid():
    chance, accepted = random.Random(0), 0
    for seed in range(12):
        schema, noise = random_schema(seed), torch.Generator().manual_seed(seed)
        options = {"temperature": 1, "seed": seed, "thinking_budget": seed % 4, "min_tokens": 3}
        asked = asking({"json_schema": json.dumps(schema)}, REASONING, **options)
        logits, owner = (
            torch.randn(400, SIZE, generator=noise),
            constrained(REASONING, [START], 1, asked),
        )
        while owner.token_ids[-1] != END:
            owner.token_ids += sample(logits[len(owner.token_ids)][None], [owner]).token_ids
        output = owner.token_ids
        assert is_valid(TOKENIZER.decode(output[output.index(STOP) + 1 : -1]), schema)

        owner = constrained(REASONING, [START], 1, asked)
        while (at := len(owner.token_ids)) < len(output):
            if chance.random() < 0.2:
                owner = constrained(REASONING, owner.token_ids, 1, asked)
            guesses = output[at:-1][:4]
            draft = tuple(t if chance.random() < 0.8 else chance.randrange(SIZE) for t in guesses)
            drawn = sample(logits[at : at + 1 + len(draft)], [owner], drafts=[draft]).token_ids
            right = next((i for i, t in enumerate(draft) if t != drawn[i]), len(draft))
            owner.token_ids += drawn[: right + 1]
            accepted += right
        assert owner.token_ids == output
    assert accepted > 100


def dead_end(asked, output="", spec=PLAIN):
    owner = constrained(spec, [0, *encode(output)], 1, asked)
    assert sample(torch.zeros(1, SIZE), [owner]).token_ids == [DEAD_END]
    return owner.constraints.dead_end


def test_other_options_that_leave_a_grammar_no_token_are_named():
    asked = asking({"regex": "ab"}, bad_words=words(encode("a") + encode("b")))
    assert dead_end(asked, "a").field == "sampling.bad_words"


def test_a_resumed_output_that_breaks_the_grammar_is_refused():
    refusal = dead_end(asking({"regex": "ab"}), "b")
    assert (refusal.field, refusal.code) == ("sampling.grammar", pb.CODE_INVALID_ARGUMENT)


def test_a_grammar_whose_work_grows_with_the_output_is_cut_off():
    """llguidance's own limits let this one take longer with every token."""
    spec = spec_with(limits=pb.Limits(max_grammar_token_seconds=0.002))
    owner = constrained(spec, [0], 1, asking({"context_free": "start: e\ne: e e | /./"}))
    while owner.constraints.rulings(owner.token_ids)[0]:
        owner.token_ids += encode("x")
    refusal = owner.constraints.dead_end
    assert refusal.code == pb.CODE_RESOURCE_EXHAUSTED
    assert "max_grammar_token_seconds" in str(refusal)


@pytest.mark.parametrize(
    ("asked", "spec", "field"),
    [
        (pb.Sampling(grammar={"regex": "a"}), PLAIN, "grammar"),
        (pb.Sampling(grammar={"compiled": b'start: "a"'}), PLAIN, "grammar.compiled"),
        (asking({"regex": "a"}), Spec(vocab_size=9, eos_token_ids=[0]), "grammar.compiled"),
        (
            asking({"regex": "a"}),
            Spec(vocab_size=SIZE, vocabulary=PLAIN.vocabulary),
            "stop_token_ids",
        ),
        (
            asking({"regex": "a", "includes_thinking": True}, thinking_budget=1),
            REASONING,
            "grammar.includes_thinking",
        ),
    ],
)
def test_a_rank_that_does_not_sample_refuses_the_same(asked, spec, field):
    def admit(samples):
        check_sampling(asked, spec)
        cache.Grammars(spec, samples).prepare(asked.grammar.compiled)

    for samples in (True, False):
        with pytest.raises(Refusal) as refused:
            admit(samples)
        assert refused.value.field == f"sampling.{field}"


def test_a_worker_keeps_the_grammars_that_were_used_last(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_GRAMMARS", 2)
    grammars = cache.Grammars(PLAIN)
    a, b, c = (asking({"regex": each}).grammar.compiled for each in "abc")
    first_a, first_b, *_ = map(grammars.prepare, [a, b, a, c])
    assert grammars.prepare(a) is first_a
    assert grammars.prepare(b) is not first_b


def sentence_piece():
    pieces = ["a", "▁a", "▁", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return TokenizersBackend(tokenizer_object=tokenizer)


@pytest.mark.parametrize(
    "load", [lambda: TOKENIZER, sentence_piece, lambda: AutoTokenizer.from_pretrained(smollm2())]
)
def test_the_bytes_of_a_texts_tokens_add_up_to_the_text(load):
    tokenizer, text = load(), " ".join([*CORPUS, "[NEW] x\t\xa0\xad"])
    tokens = describe(tokenizer, len(tokenizer), []).tokens
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(tokens[token] for token in token_ids) == text.encode()


def test_a_tokenizer_whose_pieces_are_no_bytes_says_so():
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "[UNK]": 1}))
    tokenizer.decoder = decoders.WordPiece()
    assert "neither" in describe(TokenizersBackend(tokenizer_object=tokenizer), 2, []).problem
