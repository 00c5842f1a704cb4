"""What a kernel is told of each row, as one array that reaches the device in one copy."""

import math
import struct
from collections.abc import Callable
from hashlib import blake2b
from itertools import repeat

import numpy as np
from torch import Tensor

from workers.sequence import Sequence

# `struct options` in workers/kernels/draw.h has the same layout.
OPTIONS = np.dtype(
    [
        ("keys", np.uint32, 3),  # of the noise
        ("slot", np.int32),  # its row of the penalties' table, or -1
        ("forced", np.int32),  # the token, whatever the scores are, or -1
        ("top_k", np.int32),  # the vocabulary's size keeps all
        ("top_p", np.float32),  # 1 keeps all
        ("log_min_p", np.float32),
        ("temperature", np.float32),  # 0 is greedy
        ("repetition", np.float32),
    ]
)
_RECORD = struct.Struct("=12s3i4f")
_COUNTER = struct.Struct("<QQ")
_TINY = 1e-37  # the least divisor: a device may flush denormal numbers to zero

# Takes logits, their OPTIONS and the penalties' table. Gives an int64 token or NOT_FINITE for each
# row, and does not wait.
Kernel = Callable[[Tensor, np.ndarray, Tensor], Tensor]
# One that also takes the bits of each row's Mask, end to end.
MaskingKernel = Callable[[Tensor, np.ndarray, Tensor, np.ndarray], Tensor]


def pack(
    sequences: list[Sequence], slots: list[int], vocab_size: int, depths: list[int] | None = None
) -> np.ndarray:
    """A row's depth is the number of draft tokens between its sequence's last token and itself."""
    records = map(_record, sequences, slots, depths or repeat(0), repeat(vocab_size))
    return np.frombuffer(bytearray().join(records), OPTIONS)


def _record(sequence: Sequence, slot: int, depth: int, vocab_size: int) -> bytes:
    asked = sequence.sampling
    repetition = 1.0 if slot < 0 else max(asked.repetition_penalty or 1.0, _TINY)
    if not (temperature := asked.temperature):
        return _RECORD.pack(b"", slot, -1, vocab_size, 1, -math.inf, 0, repetition)
    top_k, min_p, position = asked.top_k, asked.min_p, len(sequence.token_ids) + depth
    return _RECORD.pack(
        blake2b(_COUNTER.pack(asked.seed, position), digest_size=12).digest(),
        slot,
        -1,
        top_k if 0 < top_k < vocab_size else vocab_size,
        asked.top_p or 1,
        math.log(min_p) if min_p else -math.inf,
        temperature if temperature > _TINY else _TINY,
        repetition,
    )
