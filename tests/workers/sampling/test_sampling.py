"""The options against transformers' processors, and the draws against their distribution."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from stepring.v1.executor_pb2 import Thinking
from tests.workers.sampling import support
from tests.workers.sampling.support import CPU, SEEDS, batch, released, sequence
from workers.sampling import Sampler, reference
from workers.sampling.options import pack
from workers.sampling.penalties import Penalties
from workers.sequence import NOT_FINITE

VOCAB = 200


@pytest.fixture(scope="module", params=["torch", "C"])
def sample(request):
    @cache
    def sampler(rows, vocab_size):
        made = Sampler(CPU, vocab_size, rows)
        if request.param == "C":
            assert made.warm_up(torch.float32) == "sampling uses its C kernel"
        return made

    return lambda logits, sequences: support.sample(logits, sequences, sampler(*logits.shape))


def tempered(logits, sequences):
    penalties = Penalties(CPU, VOCAB, len(sequences))
    packed = pack(sequences, penalties.update(sequences), VOCAB)
    return reference.tempered(reference.penalized(logits, packed, penalties.table), packed)


def gumbel_noise(sequences, vocab_size):
    keys = pack(sequences, [-1] * len(sequences), vocab_size)["keys"]
    return reference.gumbel_noise(keys, vocab_size, CPU)


def random_logits(rows, vocab=VOCAB):
    return 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(rows))


def options(**strategies):
    optional = {key: st.sampled_from(values) for key, values in strategies.items()}
    return st.lists(st.fixed_dictionaries({}, optional=optional), min_size=1, max_size=6)


USUAL = options(
    temperature=[0.25, 1, 2],
    top_k=[1, 5, 150, 999],
    top_p=[0.1, 0.6, 0.95, 1],
    min_p=[0.01, 0.3, 1],
    repetition_penalty=[0.5, 1, 1.5],
    frequency_penalty=[-1, 0.5],
    presence_penalty=[-2, 1.5],
    seed=[1, 2**63],
    logprobs=[0, 3],
)
EXTREME = options(
    temperature=[1e-45, 1e-30, 1, 3e38],
    top_k=[1, 2**32 - 1],
    top_p=[1e-45, 1e-9, 0.99999994],
    min_p=[1e-45, 1],
    repetition_penalty=[1e-45, 3e38],
    frequency_penalty=[-2, 2],
    seed=[2**64 - 1],
    logprobs=[0, 2 * VOCAB],
)


def histories(chosen):
    token_ids = [*range(0, VOCAB, 3), 7, 7, 7, 9, 12, 12]
    return [sequence(token_ids[id:], id=id, prompt_length=50, **o) for id, o in enumerate(chosen)]


def expected_scores(logits, owner):
    o, token_ids, scores = owner.sampling, torch.tensor([owner.token_ids]), logits[None].clone()
    scores = hf.RepetitionPenaltyLogitsProcessor(o.repetition_penalty or 1.0)(token_ids, scores)
    output = owner.token_ids[owner.prompt_length :]
    for token in set(output):
        scores[0, token] -= o.frequency_penalty * output.count(token) + o.presence_penalty
    for processor in (
        hf.TemperatureLogitsWarper(o.temperature or 1.0),
        hf.TopKLogitsWarper(o.top_k or VOCAB),
        hf.TopPLogitsWarper(o.top_p or 1.0),
        hf.MinPLogitsWarper(o.min_p),
    ):
        scores = processor(token_ids, scores)
    return scores[0]


def test_the_tokens_of_a_seed_are_those_of_the_first_release(sample):
    assert [sample(*batch(seed)).token_ids for seed in SEEDS] == list(map(released, SEEDS))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(USUAL)
def test_options_match_transformers(sample, chosen):
    logits, sequences = random_logits(len(chosen)), histories(chosen)
    tokens = sample(logits, sequences).token_ids
    assert torch.equal(logits, random_logits(len(chosen)))
    for row, owner in enumerate(sequences):
        expected = expected_scores(logits[row], owner)
        if owner.sampling.temperature:
            scores = tempered(logits[row, None], [owner])[0]
            torch.testing.assert_close(scores, expected - expected.max(), atol=1e-4, rtol=0)
            expected += gumbel_noise([owner], VOCAB)[0]
        assert tokens[row] == expected.argmax()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(USUAL | EXTREME, st.sampled_from([torch.nan, torch.inf, -torch.inf]), st.integers(1, 3))
def test_a_row_depends_on_no_other_even_a_broken_one(sample, chosen, poison, stride):
    logits, sequences = random_logits(len(chosen)), histories(chosen)
    logits[0, ::stride] = poison
    together = sample(logits, sequences)
    for row, owner in enumerate(sequences):
        alone = sample(logits[row, None], [owner])
        assert alone.token_ids == [together.token_ids[row]]
        fails = not row and (poison != -torch.inf or stride == 1)
        assert together.token_ids[row] in ([NOT_FINITE] if fails else range(VOCAB))
        if row:
            assert alone.logprobs.get(row) == together.logprobs.get(row)
    drawing = [row for row, owner in enumerate(sequences) if owner.sampling.temperature]
    assert not tempered(logits, sequences)[drawing].isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_logit_that_is_not_finite_is_found_under_every_option(sample, dtype):
    chosen = [{}, {"temperature": 1, "top_p": 0.5, "logprobs": 2}, {"presence_penalty": 1}, {}]
    for value in (torch.nan, -torch.nan, torch.inf):
        for place in (0, 7, 256, 599):
            logits, sequences = random_logits(4, 600).to(dtype), histories(chosen)
            thinking = Thinking(start_token_id=1, stop_token_id=2, early_stop_token_ids=[2])
            sequences[3].constraints = support.out_of_budget(thinking, len(sequences[3].token_ids))
            assert sample(logits, sequences).token_ids[3] == 2
            logits[:, place] = value
            assert sample(logits, sequences).token_ids == [NOT_FINITE] * 4


def test_a_batch_of_several_slices(monkeypatch):
    sequences = histories([{"temperature": 1, "seed": seed, "logprobs": 1} for seed in range(7)])
    whole = support.sample(random_logits(7), sequences)
    monkeypatch.setattr(reference, "_SLICE_LOGITS", 3 * VOCAB)
    assert support.sample(random_logits(7), sequences) == whole


@pytest.mark.parametrize(
    "narrow", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}]
)
def test_the_narrowest_options_are_greedy(sample, narrow):
    logits = random_logits(50)
    sequences = [sequence([0], seed=seed, **{"temperature": 9} | narrow) for seed in range(50)]
    assert sample(logits, sequences).token_ids == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("cut", [{"top_k": 3}, {"top_p": 0.6}])
def test_ties_keep_the_lowest_ids(sample, cut):
    logits = torch.tensor([[-9, 1, 1, 1, 1, 1.5]], dtype=torch.bfloat16).expand(200, -1)
    sequences = [sequence([0], temperature=1, seed=seed, **cut) for seed in range(200)]
    assert set(sample(logits, sequences).token_ids) == {1, 2, 5}


def test_logprobs_come_before_the_options(sample):
    logits = random_logits(3)
    hot = {"temperature": 50, "top_k": 99, "repetition_penalty": 2}
    sampled = sample(logits, histories([{"logprobs": 0}, {}, hot | {"logprobs": 4}]))
    assert sampled.logprobs.keys() == {0, 2}
    assert (sampled.logprobs[0].rank, list(sampled.logprobs[0].top_token_ids)) == (1, [])
    entry, token = sampled.logprobs[2], sampled.token_ids[2]
    values, ids = (t.tolist() for t in logits[2].log_softmax(0).sort(descending=True))
    assert (entry.sequence_id, entry.rank) == (2, ids.index(token) + 1)
    assert entry.logprob == pytest.approx(values[ids.index(token)])
    assert list(entry.top_token_ids) == ids[:4]
    assert list(entry.top_logprobs) == pytest.approx(values[:4])


def assert_distributed(draws, probabilities):
    """Pearson's chi-square, which also fails counts that are too even to be chance."""
    expected = probabilities.flatten().double() * draws.numel()
    counts = torch.bincount(draws.flatten(), minlength=len(expected))
    statistic = ((counts - expected) ** 2 / expected).sum()
    p = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2)
    assert 1e-4 < p < 1 - 1e-4


@pytest.mark.parametrize(
    "counter",
    [lambda i: (i, 1), lambda i: (2**64 - 1 - (i << 32), 1), lambda i: (7, 1 + i)],
    ids=["neighbouring seeds", "high bits of seeds", "positions"],
)
def test_draws_follow_the_distribution_and_are_independent(sample, counter):
    logits, sequences = torch.linspace(0, 1.4, 8), []
    for index in range(12_000):
        seed, position = counter(index)
        sequences.append(sequence([0], temperature=0.7, seed=seed))
        sequences[-1].token_ids = range(position)
    draws = torch.tensor(sample(logits.expand(len(sequences), -1), sequences).token_ids)
    probabilities = (logits / 0.7).softmax(0)
    assert_distributed(draws, probabilities)
    assert_distributed(draws[::2] * 8 + draws[1::2], probabilities.outer(probabilities))


def test_noise_is_gumbel_and_independent_over_a_large_vocabulary():
    noise = gumbel_noise([sequence([0], temperature=1, seed=seed) for seed in range(8)], 2**17)
    assert noise.isfinite().all()
    bins = (torch.exp(-torch.exp(-noise.double())) * 16).long()
    even = torch.full((256,), 1 / 256)
    assert_distributed(bins[::2] * 16 + bins[1::2], even)
    for bit in range(17):
        pairs = bins.view(8, -1, 2, 2**bit)
        assert_distributed(pairs[:, :, 0] * 16 + pairs[:, :, 1], even)
    # The tail decides whether unlikely tokens are ever drawn.
    tail = noise[noise > 7] - 7
    assert len(tail) == pytest.approx(noise.numel() * torch.e**-7, rel=0.15)
    assert tail.mean() == pytest.approx(1, rel=0.15)
