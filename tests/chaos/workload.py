"""Seeded requests, and which of them leave no room for another answer."""

from dataclasses import dataclass

import torch

from stepring import Sampling
from tests.chaos.errors import Broken
from tests.reference import TOLERANCE
from tests.workers.sampling.support import sample
from workers.sequence import Sequence

VOCABULARY = 512
PENALTIES = (
    {},
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": 0.4},
)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: dict
    expected: list[int] | None = None  # from the undisturbed run


def make_requests(random, count):
    """Greedy and sampled, under each penalty. Some stop early. Many share a prefix."""

    def tokens(length):
        return [random.randrange(VOCABULARY) for _ in range(length)]

    prefixes, requests = [[], tokens(20), tokens(50)], []
    for index in range(count):
        sampling = {"max_tokens": random.randint(8, 40), **PENALTIES[index % len(PENALTIES)]}
        # With overlap, the row behind a stop token has been launched by the time that it is known.
        sampling["stop_token_ids"] = tokens(random.choice([0, 0, 20]))
        if index % 2:
            sampling |= {"temperature": random.uniform(0.6, 1.4), "seed": random.getrandbits(64)}
        prompt = random.choice(prefixes) + tokens(random.randint(1, 40))
        requests.append(Request(prompt, sampling))
    return requests


def has_near_tie(request, reference):
    """Whether rounding could change a token. Raises if one is not transformers' choice at all."""
    start, token_ids = len(request.prompt), request.prompt + request.expected
    logits = reference.logits(token_ids[:-1])[start - 1 :]
    options = Sampling(**request.sampling)
    sequences = [
        Sequence(0, token_ids[:end], start, 0, [], options, len(token_ids))
        for end in range(start, len(token_ids))
    ]
    nudge = TOLERANCE * torch.nn.functional.one_hot(torch.tensor(request.expected), VOCABULARY)
    if sample(logits + nudge, sequences).token_ids != request.expected:
        raise Broken(f"the undisturbed run differs from transformers: {request}")
    return sample(logits - nudge, sequences).token_ids != request.expected
