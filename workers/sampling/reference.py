"""The draw in plain torch: what the kernels must match, and what runs where they cannot.

On Atlas A2 and A3, any right shift and a cumulative sum of int64 would leave the AI cores for the
far slower AI CPU. So neither is used here.
"""

import math

import numpy as np
import torch
from torch import Tensor

from workers.platform.tensors import upload
from workers.sampling.penalties import UNSEEN
from workers.sequence import NOT_FINITE

BYTES_PER_LOGIT = 48  # of the temporaries at their peak
_SLICE_LOGITS = 1 << 22  # worked on at a time, which bounds the temporaries
_HUGE = torch.finfo(torch.float32).max


def slice_rows(vocab_size: int) -> int:
    return max(1, _SLICE_LOGITS // vocab_size)


def pick(logits: Tensor, options: np.ndarray, table: Tensor) -> Tensor:
    rows = slice_rows(logits.shape[1])
    parts = [
        _pick(logits[start : start + rows].float(), options[start : start + rows], table)
        for start in range(0, len(options), rows)
    ]
    tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
    if len(forced := np.flatnonzero(options["forced"] >= 0)):
        index, values = upload([forced, options["forced"][forced]], tokens.device)
        tokens.index_copy_(0, index, values)
    # A maximum is NaN if any of its numbers is.
    return tokens.masked_fill_(~(logits.amax(dim=1).abs() < math.inf), NOT_FINITE)


def _pick(logits: Tensor, options: np.ndarray, table: Tensor) -> Tensor:
    scores = penalized(logits, options, table)
    tokens = _argmax(scores)
    if len(rows := options["temperature"].nonzero()[0]):
        index = upload(rows, scores.device)
        scores = tempered(scores.index_select(0, index), options[rows])
        scores += gumbel_noise(options["keys"][rows], scores.shape[1], scores.device)
        tokens.index_copy_(0, index, _argmax(scores))
    return tokens


def _argmax(scores: Tensor) -> Tensor:
    """The lowest id among the best. On the cpu, numpy's is vectorised and torch's is not."""
    return torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(1)


def penalized(logits: Tensor, options: np.ndarray, table: Tensor) -> Tensor:
    """A copy with the three penalties applied, in which a NaN has become the worst score."""
    scores = without_nan(logits).contiguous()
    if len(rows := np.flatnonzero(options["slot"] >= 0)):
        index, slots = upload([rows, options["slot"][rows]], scores.device)
        old, deduction = scores.index_select(0, index), table.index_select(0, slots)
        divisor = _column(options["repetition"][rows], scores)
        new = without_nan(torch.where(old > 0, old / divisor, old * divisor).sub_(deduction))
        scores.index_copy_(0, index, torch.where(deduction == UNSEEN, old, new))
    return scores


def tempered(scores: Tensor, options: np.ndarray) -> Tensor:
    """Applies temperature, top_k, top_p and min_p. The best token gets 0, a dropped one -inf."""
    best = scores.amax(dim=1, keepdim=True).clamp(min=-_HUGE)
    result = (scores - best) / _column(options["temperature"], scores)
    if (options["log_min_p"] > -math.inf).any():
        result.masked_fill_(result < _column(options["log_min_p"], scores), -math.inf)
    if len(rows := np.flatnonzero((options["top_k"] < scores.shape[1]) | (options["top_p"] < 1))):
        index = upload(rows, scores.device)
        kept = _top(scores.index_select(0, index), best.index_select(0, index), options[rows])
        result.index_copy_(0, index, result.index_select(0, index).masked_fill_(~kept, -math.inf))
    return result


def _top(scores: Tensor, best: Tensor, options: np.ndarray) -> Tensor:
    """Which tokens top_k and top_p keep. Of tokens with equal scores, the lowest ids stay."""
    ranked = scores.topk(int(options["top_k"].max()), dim=1).values
    limit = upload(options["top_k"], scores.device)[:, None]
    mass = ((ranked - best) / _column(options["temperature"], scores)).exp_().cumsum(dim=1)
    share = _column(np.where(options["top_p"] < 1, options["top_p"], math.inf), scores)
    count = torch.minimum(_count(mass < share * mass.gather(1, limit - 1)) + 1, limit.int())
    least = ranked.gather(1, count.long() - 1)
    above, tied = scores > least, scores == least
    return above | (tied & (tied.cumsum(dim=1, dtype=torch.int32) <= count - _count(above)))


def gumbel_noise(keys: np.ndarray, vocab_size: int, device: torch.device) -> Tensor:
    """Finite noise for every token id, from each row's three keys."""
    bits = torch.arange(vocab_size, device=device).repeat(len(keys), 1)
    # 32-bit values times 31-bit odd multipliers: int64 never overflows, on any device.
    for key, multiplier in zip(
        upload(keys.T[:, :, None], device), (0x6A09E667, 0x3C6EF373, 0x510E527F), strict=True
    ):
        bits.bitwise_xor_(key).mul_(multiplier).bitwise_and_(0xFFFFFFFF)
        # This is bits >> 16, since float32 holds the upper half exactly.
        bits.bitwise_xor_((bits & 0xFFFF0000).float().mul_(2.0**-16).long())
    # The winning noise comes from values near 0, where float32 keeps all 32 bits.
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def without_nan(scores: Tensor) -> Tensor:
    """A row that gives no token still goes through the draw, whose indices must stay in range."""
    return scores.nan_to_num(nan=-math.inf, posinf=_HUGE, neginf=-math.inf)


def _count(marks: Tensor) -> Tensor:
    return marks.sum(dim=1, keepdim=True, dtype=torch.int32)


def _column(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(values.copy(), like.device, np.float32)[:, None]
