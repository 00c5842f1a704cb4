"""The options that name tokens, against transformers' processors, and drafts under all options."""

import random

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    NoBadWordsLogitsProcessor,
    SequenceBiasLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from tests.workers.constraints.support import constrained, words
from tests.workers.sampling.support import CPU, batch, sample, sequence
from workers.engine.sampling_checks import check_sampling
from workers.errors import Refusal
from workers.sampling import Sampler, reference
from workers.sequence import DEAD_END, NOT_FINITE

VOCAB = 11
SPEC = Spec(
    vocab_size=VOCAB,
    thinking=pb.Thinking(start_token_id=1, stop_token_id=2, early_stop_token_ids=[5, 2, 6]),
    limits=pb.Limits(max_logprobs=2, max_logit_bias=2, max_bad_word_tokens=3),
)
PROMPT = [0, 0]


@pytest.fixture(scope="module", params=["torch", "C"])
def sampler(request):
    made = Sampler(CPU, VOCAB, 6)
    if request.param == "C":
        assert made.warm_up(torch.bfloat16) == "sampling uses its C kernel"
    return made


def random_options(chance):
    """Those that restrict tokens, and the others."""

    def tokens(most):
        return chance.choices(range(3, VOCAB), k=chance.randint(1, most))

    def some(options):
        return {name: value for name, value in options.items() if chance.random() < 0.5}

    rules = {
        "logit_bias": {token: chance.uniform(-3, 3) for token in tokens(4)},
        "allowed_token_ids": [1, 2, *tokens(6)],
        "min_tokens": chance.randint(1, 5),
        "bad_words": words(*(tokens(3) for _ in range(5))),
    }
    usual = {
        "temperature": 1.5,
        "top_p": 0.8,
        "repetition_penalty": 1.7,
        "frequency_penalty": 0.9,
        "presence_penalty": -0.3,
    }
    return some(rules), some(usual) | {"seed": chance.getrandbits(64), "stop_token_ids": [3, 4]}


def as_transformers_leaves_them(logits, owner):
    asked, processors = owner.sampling, LogitsProcessorList()
    if asked.logit_bias:
        bias = [[[token], value] for token, value in asked.logit_bias.items()]
        processors.append(SequenceBiasLogitsProcessor(bias))
    if asked.allowed_token_ids:
        others = set(range(VOCAB)).difference(asked.allowed_token_ids)
        processors.append(SuppressTokensLogitsProcessor(list(others)))
    if asked.bad_words:
        processors.append(NoBadWordsLogitsProcessor([w.token_ids[:] for w in asked.bad_words]))
    if asked.min_tokens:
        processors.append(MinNewTokensLengthLogitsProcessor(len(PROMPT), asked.min_tokens, [3, 4]))
    return processors(torch.tensor([owner.token_ids]), logits[None].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_rules_give_what_transformers_processors_give(sampler, dtype, monkeypatch):
    monkeypatch.setattr(reference, "_SLICE_LOGITS", 3 * VOCAB)
    chance, noise = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(4):
        options = [random_options(chance) for _ in range(6)]
        owners = [constrained(SPEC, PROMPT, 2, pb.Sampling(**a, **b)) for a, b in options]
        for _ in range(8):
            logits = torch.randn(6, VOCAB, generator=noise).to(dtype)
            before, tokens = logits.clone(), sample(logits, owners, sampler).token_ids
            assert torch.equal(logits, before)
            edited = torch.cat(list(map(as_transformers_leaves_them, logits, owners)))
            pairs = zip(owners, options, strict=True)
            plain = [sequence(each.token_ids, 0, 2, **usual) for each, (_, usual) in pairs]
            assert tokens == sample(edited, plain).token_ids
            for owner, token in zip(owners, tokens, strict=True):
                owner.token_ids.append(token)


def test_each_position_of_a_draft_is_drawn_as_if_the_draft_were_real(sampler):
    chance, noise, accepted = random.Random(1), torch.Generator().manual_seed(1), 0
    for _ in range(5):
        owners = []
        for id_ in range(6):
            rules, usual = random_options(chance)
            asked = pb.Sampling(**rules, **usual, thinking_budget=chance.choice([None, 1, 3]))
            asked.logprobs = 1
            owners.append(constrained(SPEC, [0, 1], 2, asked, id_))
        for _ in range(4):
            drafts, logits, expected = [], [], []
            for owner in owners:
                logits.append(torch.randn(chance.randint(1, 4), VOCAB, generator=noise))
                draft, right = [], []
                for row in logits[-1]:
                    if draft == right:
                        fresh = constrained(SPEC, owner.token_ids + draft, 2, owner.sampling)
                        right += sample(row[None], [fresh]).token_ids
                    draft.append(right[-1] if chance.random() < 0.7 else chance.randrange(VOCAB))
                drafts.append(tuple(draft[:-1]))
                expected.append(right)
            draw = sampler.draw(torch.cat(logits), owners, drafts)
            found = draw.tokens.split([len(each) for each in logits])
            for owner, tokens, right in zip(owners, found, expected, strict=True):
                assert tokens[: len(right)].tolist() == right
                owner.token_ids += right
                accepted += len(right) - 1
            entries = draw.logprobs([column.tolist() for column in draw.columns])
            ids = [id_ for id_, each in enumerate(logits) for _ in each]
            assert [entries[row].sequence_id for row in range(len(ids))] == ids
    assert accepted > 80


@pytest.mark.parametrize("seed", range(7))
def test_the_c_kernels_own_masks_give_the_tokens_of_edited_logits(seed):
    (logits, owners), chance = batch(seed), random.Random(seed)
    spec = Spec(vocab_size=logits.shape[1])
    for owner in owners[1:]:
        count = chance.choice([1, 9, spec.vocab_size])
        asked = pb.Sampling(allowed_token_ids=chance.choices(range(spec.vocab_size), k=count))
        owner.constraints = constrained(spec, [0], 1, asked).constraints
    compiled = Sampler(CPU, spec.vocab_size, len(owners))
    assert compiled.warm_up(logits.dtype) == "sampling uses its C kernel"
    assert sample(logits, owners, compiled) == sample(logits, owners)


def test_a_large_bias_keeps_the_order_of_narrow_logits(sampler):
    logits = torch.tensor([[0, 0, 0, 5.0, 5.125, *[9] * 6]], dtype=torch.bfloat16)
    owner = constrained(SPEC, PROMPT, 2, pb.Sampling(logit_bias={3: 100, 4: 100}, logprobs=0))
    sampled = sample(logits, [owner], sampler)
    assert (sampled.token_ids, sampled.logprobs[0].rank) == ([4], 7)


def test_a_dead_end_is_named_and_hides_no_nan(sampler):
    stuck = pb.Sampling(allowed_token_ids=[5], bad_words=words([5, 5]))
    owners = [constrained(SPEC, [0, *output], 1, stuck) for output in ([], [5], [5], [])]
    logits = torch.zeros(4, VOCAB)
    logits[2:, 9] = torch.nan
    assert sample(logits, owners, sampler).token_ids == [5, DEAD_END, NOT_FINITE, NOT_FINITE]
    assert owners[1].constraints.dead_end.field == "sampling.bad_words"


def test_a_dead_end_after_a_draft_is_forgotten_with_it(sampler):
    stuck = pb.Sampling(allowed_token_ids=[5, 6], bad_words=words([5, 5], [5, 6]))
    owner, logits = constrained(SPEC, PROMPT, 2, stuck), torch.arange(VOCAB * 1.0).repeat(2, 1)
    assert sampler.draw(logits, [owner], [(5,)]).tokens.tolist() == [6, DEAD_END]
    owner.token_ids.append(6)
    assert sampler.draw(logits[:1], [owner]).tokens.tolist() == [6]


def test_min_tokens_gives_way_where_only_a_stop_is_left(sampler):
    asked = pb.Sampling(allowed_token_ids=[3], stop_token_ids=[3], min_tokens=4)
    owner = constrained(SPEC, PROMPT, 2, asked)
    assert sample(torch.zeros(1, VOCAB), [owner], sampler).token_ids == [3]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"logit_bias": {VOCAB: 1}}, pb.CODE_INVALID_ARGUMENT),
        ({"logit_bias": {1: 101}}, pb.CODE_INVALID_ARGUMENT),
        ({"logit_bias": {1: float("nan")}}, pb.CODE_INVALID_ARGUMENT),
        ({"logit_bias": {1: 1, 2: 1, 3: 1}}, pb.CODE_RESOURCE_EXHAUSTED),
        ({"allowed_token_ids": [VOCAB]}, pb.CODE_INVALID_ARGUMENT),
        ({"allowed_token_ids": [1] * (VOCAB + 1)}, pb.CODE_INVALID_ARGUMENT),
        ({"min_tokens": 6}, pb.CODE_INVALID_ARGUMENT),
        ({"bad_words": words([])}, pb.CODE_INVALID_ARGUMENT),
        ({"bad_words": words([1, VOCAB])}, pb.CODE_INVALID_ARGUMENT),
        ({"bad_words": words([1, 2], [3, 4])}, pb.CODE_RESOURCE_EXHAUSTED),
        ({"prompt_logprobs": 3}, pb.CODE_INVALID_ARGUMENT),
    ],
)
def test_a_bad_option_is_refused_by_name(options, code):
    with pytest.raises(Refusal) as refused:
        check_sampling(pb.Sampling(max_tokens=5, **options), SPEC)
    assert (refused.value.field, refused.value.code) == (f"sampling.{next(iter(options))}", code)
