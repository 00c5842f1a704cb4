"""Compares a model that runs in any dtype with transformers in float32."""

from contextlib import contextmanager
from unittest import mock

from tests import reference
from workers.sampling import sample
from workers.sequence import Sequence

# Two logits this close may swap places.
TOLERANCES = {"float32": reference.TOLERANCE, "float16": 0.1, "bfloat16": 0.8}


@contextmanager
def rounded_reference(model_dir, dtype):
    with mock.patch.object(reference, "TOLERANCE", TOLERANCES[dtype]):
        yield reference.Reference(model_dir)


def assert_drawn(model, prompt, output, sampling):
    """Each token is the seed's draw from `model`, or would be with a logit higher by rounding."""
    assert len(output) > 0, "there is no output to compare"
    logits = model.logits([*prompt, *output][:-1])[len(prompt) - 1 :]
    for index, (token, scores) in enumerate(zip(output, logits, strict=True)):
        so_far = [Sequence(0, [*prompt, *output[:index]], len(prompt), 0, [], sampling, 0)]
        if sample(scores[None], so_far).token_ids != [token]:
            scores[token] += reference.TOLERANCE
            [drawn] = sample(scores[None], so_far).token_ids
            assert token == drawn, f"output token {index} is {token}; the seed draws {drawn}"
            reference.near_ties.append(reference.TOLERANCE)
