"""What is guessed, and how much of it a pass takes."""

import random

import pytest

from stepring.v1.worker_pb2 import Findings, Spec
from tests.workers.backends.torch.driver import sequence
from workers.speculation import checks
from workers.speculation.costs import Costs
from workers.speculation.drafter import ModelDrafter
from workers.speculation.ngram import NgramDrafter

CPU, GPU = (Costs.of(Spec(device=name, overlap=name != "cpu")) for name in ("cpu", "cuda"))


def guess(drafter, each, most=3):
    count = len(drafter.chances(each, len(each.token_ids), most))
    return drafter.draft({each: count})[each]


def matched(tokens, end):
    """How many tokens before `end` are also the last ones."""
    return next((n for n in range(end) if tokens[end - 1 - n] != tokens[-1 - n]), end)


def test_a_guess_follows_a_longest_match_however_the_tokens_came():
    chance = random.Random(0)
    for _ in range(30):
        # With ids that are no valid characters.
        drafter, each, alphabet = NgramDrafter(), sequence([0]), [0, 1, 0xD800, 200_000]
        while len(tokens := each.token_ids) < 60:
            tokens += chance.choices(alphabet, k=chance.randint(1, 4))
            lengths = {end: matched(tokens, end) for end in range(1, len(tokens))}
            best = [end for end, length in lengths.items() if 0 < length == max(lengths.values())]
            assert guess(drafter, each) in ([tokens[end : end + 3] for end in best] or [[]])


def test_a_sequence_learns_what_its_matches_are_worth_without_drafting():
    chance, firsts = random.Random(0), []
    for tokens in [1, 2] * 100, chance.choices(range(4), k=200):
        drafter, each = NgramDrafter(), sequence(tokens)
        firsts.append([drafter.chances(each, known, 1) for known in range(1, 201)][-20:])
    assert min(firsts[0]) > [0.95]
    assert max(firsts[1]) < [0.6]


def test_a_draft_model_that_is_wrong_is_given_up_and_tried_again_now_and_then():
    class Wrong(ModelDrafter):
        draft = None

    drafter, each, drafted = Wrong(), sequence([1]), []
    for _ in range(600):
        [count] = GPU.choose([drafter.chances(each, 1, 4)], 1, 99, 0)
        drafted.append(count)
        if count:
            drafter.on_verified(each, count, 0)
    assert drafted[0] == 4
    assert 2 <= sum(map(bool, drafted[100:])) <= 25


@pytest.mark.parametrize(("costs", "batches"), [(CPU, (1, 4, 16, 64)), (GPU, (1, 64, 128, 1024))])
def test_drafts_shrink_to_none_as_the_batch_grows_or_the_chances_fall(costs, batches):
    def mean(rows, chance):
        return sum(costs.choose([[chance] * 7] * rows, rows, 10**6, 0)) / rows

    by_batch = [mean(rows, 0.8) for rows in batches]
    assert by_batch == sorted(by_batch, reverse=True)
    assert (by_batch[0] >= 5, by_batch[-1]) == (True, 0)
    assert mean(1, 0.99) == 7 > mean(1, 0.35) > mean(1, 0.03) == 0


def test_a_long_context_makes_drafts_dearer():
    short, long = (CPU.with_context(keys).choose([[0.6] * 7], 1, 99, 0) for keys in (10, 100_000))
    assert short > long


def test_the_room_in_a_pass_goes_to_the_likeliest_tokens():
    assert GPU.choose([[0.5] * 4, [0.95] * 4, []], 3, 5, 0) == [1, 4, 0]


@pytest.mark.parametrize(
    ("backend", "method", "problem"),
    [
        ("torch", "eagle", "the torch backend cannot run --speculate eagle"),
        ("vllm", "mtp", "/models/plain has no layers for multi-token prediction"),
    ],
)
def test_a_method_that_cannot_work_is_refused(backend, method, problem):
    spec = Spec(backend=backend, model_dir="/models/plain", model_config="{}")
    spec.speculation.method = method
    checks.choose(findings := Findings(spec=spec))
    assert [problem in each for each in findings.problems] == [True]


@pytest.mark.parametrize(
    ("isa", "changes", "method"),
    [
        ("AVX512", {}, "ngram"),
        ("AMX", {"dtype": "bfloat16"}, "ngram"),
        ("AVX2", {}, "off"),
        ("AMX", {"tp": 2}, "off"),
        ("AMX", {"backend": "vllm"}, "off"),
        ("AMX", {"device": "cuda"}, "off"),
        ("AMX", {"model_config": '{"num_experts_per_tok": 2}'}, "off"),
        ("AMX", {"split": {"is_edge": True}}, "off"),
        ("AMX", {"speculation": {"method": "off", "draft_tokens": 3}}, "off"),
    ],
)
def test_ngrams_are_the_default_only_where_measured(monkeypatch, isa, changes, method):
    monkeypatch.setattr("workers.kernels.launch.isa", isa)
    spec = Spec(**{"backend": "torch", "device": "cpu", "tp": 1, "cp": 1} | changes)
    checks.choose(findings := Findings(spec=spec))
    chosen = findings.spec.speculation
    assert (chosen.method, chosen.draft_tokens > 0) == (method, method != "off")
