"""Compares a kernel with plain torch on the device itself, before any request depends on it."""

import math
from typing import Any

import numpy as np
import torch

from stepring.v1.executor_pb2 import Sampling
from workers.constraints.masks import Mask
from workers.platform.tensors import upload
from workers.sampling import reference
from workers.sampling.options import Kernel, MaskingKernel, pack
from workers.sampling.penalties import Penalties
from workers.sequence import Sequence

# Each is strong enough to change the token.
_CASES: tuple[dict[str, Any], ...] = (
    {},
    {"repetition_penalty": 3},
    {"temperature": 0.7},
    {"temperature": 9},
    {"temperature": 2, "top_k": 7},
    {"temperature": 2, "top_p": 0.05},
    {"temperature": 9, "min_p": 0.9},
    {"temperature": 2, "top_k": 40, "top_p": 0.2},
    {"temperature": 0.5, "top_k": 5, "frequency_penalty": 1.5, "presence_penalty": 2},
)
# Further rows have one of these as their last logit.
_NOT_FINITE = (math.nan, math.inf)
_CPU_VOCAB_SIZE = 3001  # nothing is compiled for a size there, and a start should be quick


def check(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, vocab_size: int, max_rows: int
) -> None:
    """Raises unless both draw the same tokens."""
    if device.type == "cpu":
        vocab_size = min(vocab_size, _CPU_VOCAB_SIZE)
    # Halves, so that the cuts go through ties.
    values = np.round(np.random.default_rng(0).normal(0, 4, vocab_size)) / 2
    history = (-values).argsort(kind="stable")[:40].tolist()
    values[1::97] = -math.inf
    cases = _CASES + _CASES[: len(_NOT_FINITE)]
    values = np.tile(values, (len(cases), 1))
    values[len(_CASES) :, -1] = _NOT_FINITE
    logits = upload(values, device, np.float32).to(dtype)
    sequences = [
        Sequence(0, history[::2] + history[:9], len(history[::2]), 0, [], Sampling(**case), 0)
        for case in cases
    ]
    for seed, sequence in enumerate(sequences):
        sequence.sampling.seed = seed
    rows = min(max_rows, len(sequences))
    penalties = Penalties(device, vocab_size, rows)
    for start in range(0, len(sequences), rows):
        some = sequences[start : start + rows]
        options = pack(some, penalties.update(some), vocab_size)
        arguments = logits[start : start + rows], options, penalties.table
        found, expected = kernel(*arguments).tolist(), reference.pick(*arguments).tolist()
        if found != expected:
            raise ArithmeticError(f"it draws {found} where torch draws {expected}")


def check_masks(kernel: MaskingKernel) -> None:
    """On the cpu. Raises unless each row draws the best token that its mask leaves."""
    size, expected = _CPU_VOCAB_SIZE, [0, 31, 32, 777, _CPU_VOCAB_SIZE - 2]
    logits = torch.arange(size, dtype=torch.float32).expand(len(expected), size)
    masks = np.concatenate([Mask.of([0, best], size).bits for best in expected])
    sequences = [Sequence(0, [0], 1, 0, [], Sampling(), 0)] * len(expected)
    options = pack(sequences, [-1] * len(expected), size)
    if (found := kernel(logits, options, torch.empty(1, 1), masks).tolist()) != expected:
        raise ArithmeticError(f"under masks it draws {found}, and not {expected}")
