"""Draws that wait for their tokens, and seeded batches with every kind of option and logit."""

import json
from pathlib import Path

import numpy as np
import torch

from stepring.v1.executor_pb2 import Sampling
from workers.constraints.base import Constraints
from workers.constraints.thinking import ThinkingBudget
from workers.sampling import Sampler
from workers.sampling.pending import Pending
from workers.sequence import NOT_FINITE, Sequence

CPU = torch.device("cpu")
USUAL = {
    "temperature": [0, 0.25, 0.7, 1, 2, 9],
    "top_k": [1, 5, 40, 150, 999],
    "top_p": [0.1, 0.6, 0.95, 1],
    "min_p": [0.01, 0.3, 1],
    "repetition_penalty": [0.5, 1, 1.5],
    "frequency_penalty": [-1, 0.7],
    "presence_penalty": [-2, 0.4],
}
EXTREME = {
    "temperature": [1e-45, 1e-30, 1, 3e38],
    "top_k": [1, 3, 2**32 - 1],
    "top_p": [1e-45, 1e-9, 0.5, 0.99999994],
    "min_p": [1e-45, 1],
    "repetition_penalty": [1e-45, 3e38],
    "frequency_penalty": [-2, 2],
}
# For each seed of `batch`, the tokens that release 0.1.0 drew. They must never change.
_RELEASED = json.loads(Path(__file__).with_name("released_tokens.json").read_text())
SEEDS = range(len(_RELEASED))


def released(seed):
    """That release also drew from logits that are not finite."""
    logits = batch(seed)[0]
    return [
        NOT_FINITE if bad else t for t, bad in zip(_RELEASED[seed], broken(logits), strict=True)
    ]


def broken(logits):
    return (logits.isnan() | logits.isposinf()).any(1) | logits.isneginf().all(1)


def sample(logits, sequences, sampler=None, drafts=None):
    """By plain torch, unless a sampler is given."""
    sampler = sampler or Sampler(logits.device, logits.shape[1], len(sequences))
    draw = sampler.draw(logits, sequences, drafts)
    return Pending(logits.device, draw.tokens, draw).result()


def sequence(token_ids, id=0, prompt_length=None, **options):
    prompt_length = len(token_ids) if prompt_length is None else prompt_length
    return Sequence(id, list(token_ids), prompt_length, 0, [], Sampling(**options), 1 << 20)


def out_of_budget(thinking, prompt_length):
    """The constraints of a sequence that is thinking, and may not."""
    return Constraints([ThinkingBudget(0, thinking, thinking.start_token_id)], prompt_length)


def batch(seed, rows=16, vocab_size=None):
    """Logits as a view with a wider stride, and their sequences."""
    random = np.random.RandomState(seed)  # whose streams numpy keeps as they are
    vocab_size = vocab_size or (1, 7, 256, 1000, 4097, 9001, 13_000)[seed % 7]
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    values, sequences = np.zeros((rows, vocab_size + seed % 4)), []
    for id, row in enumerate(values[:, :vocab_size]):
        row[:] = random.normal(
            random.choice([-20, 0, 9]), random.choice([0, 0.3, 3, 3, 8]), len(row)
        )
        if random.rand() < 0.3:
            row[:] = row.round()
        likely = (-row).argsort(kind="stable")[:30]
        if random.rand() < 0.2:
            row[random.randint(3) :: random.randint(1, 4)] = random.choice(
                [np.nan, np.inf, -np.inf]
            )
        choices = EXTREME if random.rand() < 0.2 else USUAL
        options = {
            name: each[random.randint(len(each))]
            for name, each in choices.items()
            if name == "temperature" or random.rand() < 0.4
        }
        token_ids = random.choice(likely, random.randint(1, 60)).tolist()
        options["seed"] = int.from_bytes(random.bytes(8))
        sequences.append(sequence(token_ids, id, random.randint(1, len(token_ids) + 1), **options))
    return torch.from_numpy(values).float().to(dtype)[:, :vocab_size], sequences
