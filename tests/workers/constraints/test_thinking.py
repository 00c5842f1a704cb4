"""The rules, without a model."""

import random

import pytest
import torch

from stepring._shared.thinking import last_mark
from stepring.v1.executor_pb2 import Sampling, Thinking
from tests.workers.sampling.support import sample
from workers.constraints.base import Constraints
from workers.constraints.thinking import ThinkingBudget
from workers.sequence import Sequence

# Each character is a token: < starts, > stops, $ ends a turn, and the text is "AB>C".
THINKING = Thinking(start_token_id=ord("<"), stop_token_id=ord(">"), early_stop_token_ids=b"AB>C")


def budget_for(prompt, tokens):
    mark = last_mark(prompt.encode(), *b"<>", b"$")
    return Constraints([ThinkingBudget(tokens, THINKING, mark)], len(prompt))


def output_of(prompt, tokens, wishes, resume=False):
    """`wishes` are the tokens that the model picks whenever it may."""
    budget, token_ids, wishes = budget_for(prompt, tokens), list(prompt.encode()), list(wishes)
    while wishes:
        budget = budget_for(prompt, tokens) if resume else budget
        token_ids.append(budget.rulings(token_ids)[0].forced or ord(wishes.pop(0)))
    return bytes(token_ids[len(prompt) :]).decode()


@pytest.mark.parametrize(
    ("prompt", "tokens", "wishes", "output"),
    [
        ("q", 2, "<xyz", "<xyAB>Cz"),
        ("q", 0, "<x", "<AB>Cx"),
        ("q", 0, "xyz", "xyz"),
        ("q", 3, "<xy>zzzz", "<xy>zzzz"),
        ("q<", 2, "xyz", "xyAB>Cz"),
        ("q<n", 0, "x", "AB>Cx"),
        ("q<n>n", 1, "xyz", "xyz"),
        ("q<long>a$q", 2, "x<xyz", "x<xyAB>Cz"),
        ("q<long>a$q<", 2, "xyz", "xyAB>Cz"),
        ("q<cut off$q", 1, "xyz", "xyz"),
        ("q", 3, "<xy>a<xy", "<xy>a<xAB>Cy"),
        ("q", 1, "<xy<z", "<xAB>Cy<AB>Cz"),
        ("q", 2, "<<<<x", "<<<AB>C<AB>Cx"),
        ("q", 3, "<ABx>", "<ABxAB>C>"),
    ],
)
def test_the_text_comes_exactly_at_the_budget(prompt, tokens, wishes, output):
    assert output_of(prompt, tokens, wishes) == output


def test_a_sequence_may_be_resumed_after_any_token():
    numbers = random.Random(0)
    for _ in range(300):
        prompt, wishes = ("".join(numbers.choices("<<>$ABCxxxx", k=k)) for k in (4, 20))
        tokens = numbers.randrange(6)
        assert output_of(prompt, tokens, wishes, resume=True) == output_of(prompt, tokens, wishes)


def test_a_sequence_that_comes_with_more_thinking_than_its_budget_gets_the_text_next():
    assert budget_for("q", 1).rulings(list(b"q<xyAz"))[0].forced == ord("A")


def test_a_forced_token_beats_the_options_and_has_the_models_logprob():
    options = Sampling(temperature=1, top_k=1, logprobs=0)
    sequences = [
        Sequence(id_, list(b"q<"), 2, 0, [], options, 9, constraints=budget_for("q<", tokens))
        for id_, tokens in enumerate((1, 0))
    ]
    logits = torch.arange(128.0).repeat(2, 1)
    sampled = sample(logits, sequences)
    assert sampled.token_ids == [127, ord("A")]
    assert sampled.logprobs[1].logprob == pytest.approx(logits[1].log_softmax(0)[ord("A")].item())
    assert sampled.logprobs[1].rank == 128 - ord("A")
