"""Compares a model that runs in any dtype with transformers in float32."""

import pytest

from tests import reference
from tests.near_ties import near_ties
from tests.workers.sampling.support import sample
from workers.sequence import Sequence

# Two logits this close may swap places.
TOLERANCES = {"float32": reference.TOLERANCE, "float16": 0.1, "bfloat16": 0.8}


def rounded_reference(model_dir, dtype):
    return reference.Reference(model_dir, TOLERANCES[dtype])


def assert_drawn(model, prompt, output, sampling):
    """Each token is the seed's draw from `model`, or would be with a logit higher by rounding."""
    assert len(output) > 0, "there is no output to compare"
    logits = model.logits([*prompt, *output][:-1])[len(prompt) - 1 :]
    for index, (token, scores) in enumerate(zip(output, logits, strict=True)):
        so_far = [Sequence(0, [*prompt, *output[:index]], len(prompt), 0, [], sampling, 0)]
        if sample(scores[None], so_far).token_ids != [token]:
            scores[token] += model.tolerance
            [drawn] = sample(scores[None], so_far).token_ids
            assert token == drawn, f"output token {index} is {token}; the seed draws {drawn}"
            near_ties.append(model.tolerance)


def assert_prompt_logprobs(model, prompt, entries, first=1, top=0):
    """`entries` are for all of the prompt's tokens from position `first` on."""
    logprobs, close = model.logits(prompt).log_softmax(1)[first - 1 : -1], model.tolerance
    for token, entry, expected in zip(prompt[first:], entries, logprobs, strict=True):
        own, best = expected[token].item(), entry.top_logprobs[:]
        assert entry.logprob == pytest.approx(own, abs=close)
        assert (expected > own + close).sum() < entry.rank <= (expected >= own - close).sum()
        assert best == pytest.approx(expected.topk(top).values.tolist(), abs=close)
        found = expected[entry.top_token_ids[:]].tolist()
        assert best == pytest.approx(found, abs=close)
