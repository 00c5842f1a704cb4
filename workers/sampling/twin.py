"""Turns logits into tokens, as the Sampling message in executor.proto describes.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of (seed, position,
token id). There is no generator state, so the batch, the device and a recompute change nothing.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepring.v1.executor_pb2 import Logprobs, Sampling
from workers.device import download, upload
from workers.sequence import Sampled, Sequence

_SLICE_LOGITS = 1 << 22  # sampled at a time, which bounds the temporaries
_BYTES_PER_LOGIT = 48  # of those temporaries at their peak
_TINY = 1e-37  # the least divisor: a device may flush denormal numbers to zero
_HUGE = torch.finfo(torch.float32).max


@dataclass(slots=True)
class Draw:
    """The tokens of a batch, which the device may still be computing."""

    tokens: Tensor  # int64, one for each row
    columns: list[Tensor]  # what `logprobs` needs from the device; empty if no one asked
    asking: list[list[Sequence]]

    def logprobs(self, values: list[list[Any]]) -> dict[int, Logprobs]:
        """By sequence id. `values` has each of the columns as a list."""
        found: dict[int, Logprobs] = {}
        for index, each in enumerate(self.asking):
            found |= _entries(each, values[4 * index : 4 * index + 4])
        return found


class Sampler:
    def __init__(self, device: torch.device, vocab_size: int, max_rows: int) -> None:
        self._rows = _slice_rows(vocab_size)

    def warm_up(self, dtype: torch.dtype) -> str:
        """Returns a line for the log."""
        return "sampling with torch"

    def draw(self, logits: Tensor, sequences: list[Sequence]) -> Draw:
        """Picks each sequence's next token from its row of `logits`, and does not wait."""
        picked, asking, columns = [], [], []
        for start in range(0, len(sequences), self._rows):
            part = logits[start : start + self._rows].float()
            owners = sequences[start : start + self._rows]
            tokens = _pick(part, owners)
            _force(tokens, owners)
            picked.append(tokens)
            if askers := {r: s for r, s in enumerate(owners) if s.sampling.HasField("logprobs")}:
                asking.append(list(askers.values()))
                columns += _logprobs(part, tokens, askers)
        return Draw(picked[0] if len(picked) == 1 else torch.cat(picked), columns, asking)

    def release(self, sequence_ids: list[int]) -> None:
        """These sequences draw no more."""


def sample(
    logits: Tensor, sequences: list[Sequence], share: Callable[[Tensor], object] | None = None
) -> Sampled:
    """Draws and waits. Before the wait, `share` gets the tokens on the device."""
    if not sequences:
        return Sampled([])
    draw = Sampler(logits.device, logits.shape[1], len(sequences)).draw(logits, sequences)
    if share:
        share(draw.tokens)
    token_ids, *values = download([draw.tokens, *draw.columns])
    return Sampled(token_ids, draw.logprobs(values))


def scratch_bytes(rows: int, vocab_size: int) -> int:
    """The most memory that `sample` takes beside its logits."""
    return min(rows, _slice_rows(vocab_size)) * vocab_size * _BYTES_PER_LOGIT


def _slice_rows(vocab_size: int) -> int:
    return max(1, _SLICE_LOGITS // vocab_size)


def _pick(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    if logits.is_cpu and not any(s.sampling.temperature or _has_penalty(s) for s in sequences):
        values = logits.numpy()
        best = values.argmax(axis=1)
        # numpy takes a NaN for the best score, so the winners show whether there is one.
        if np.isfinite(values[np.arange(len(best)), best]).all():
            return torch.from_numpy(best)
    scores = penalized(logits, sequences)
    tokens = _argmax(scores)
    if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.temperature]:
        index = upload(rows, scores.device)
        drawing = [sequences[row] for row in rows]
        scores = tempered(scores.index_select(0, index), [s.sampling for s in drawing])
        scores += gumbel_noise(drawing, scores.shape[1], scores.device)
        tokens.index_copy_(0, index, _argmax(scores))
    return tokens


def _argmax(scores: Tensor) -> Tensor:
    """The lowest id among the best. On the cpu, numpy's is vectorised and torch's is not."""
    return torch.from_numpy(scores.numpy().argmax(axis=1)) if scores.is_cpu else scores.argmax(1)


def _has_penalty(sequence: Sequence) -> bool:
    options = sequence.sampling
    repeats = options.repetition_penalty not in (0, 1)
    return repeats or bool(options.frequency_penalty or options.presence_penalty)


def _force(tokens: Tensor, sequences: list[Sequence]) -> None:
    """Puts in the early-stopping text of those whose thinking budget is spent."""
    forced = [
        (row, token)
        for row, s in enumerate(sequences)
        if s.budget and (token := s.budget.forced_after(s.token_ids)) is not None
    ]
    if forced:
        rows, values = upload(np.transpose(forced), tokens.device)
        tokens.index_copy_(0, rows, values)


def penalized(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """A copy with the three penalties applied, in which a NaN has become the worst score."""
    scores = _without_nan(logits).contiguous()
    places, divisors, deductions = [], [], []
    for row, sequence in enumerate(sequences):
        if not _has_penalty(sequence):
            continue
        options = sequence.sampling
        repetition = max(options.repetition_penalty or 1.0, _TINY)
        seen, inverse = np.unique(sequence.token_ids, return_inverse=True)
        counts = np.bincount(inverse[sequence.prompt_length :], minlength=len(seen))
        places.append(row * scores.shape[1] + seen)
        divisors.append(np.full(len(seen), repetition))
        deductions.append(
            counts * options.frequency_penalty + (counts > 0) * options.presence_penalty
        )
    if places:
        index = upload(np.concatenate(places), scores.device)
        factors = [np.concatenate(divisors), np.concatenate(deductions)]
        divisor, deduction = upload(factors, scores.device, np.float32)
        old = scores.view(-1).index_select(0, index)
        new = torch.where(old > 0, old / divisor, old * divisor) - deduction
        scores.view(-1).index_copy_(0, index, _without_nan(new))
    return scores


def tempered(scores: Tensor, options: list[Sampling]) -> Tensor:
    """Applies temperature, top_k, top_p and min_p. The best token gets 0, a dropped one -inf."""
    best = scores.amax(dim=1, keepdim=True).clamp(min=-_HUGE)
    temperature = _column((max(o.temperature, _TINY) for o in options), scores)
    result = (scores - best) / temperature
    if any(o.min_p for o in options):
        floor = _column((math.log(o.min_p) if o.min_p else -math.inf for o in options), scores)
        result.masked_fill_(result < floor, -math.inf)
    vocab_size = scores.shape[1]
    if rows := [r for r, o in enumerate(options) if 0 < o.top_k < vocab_size or 0 < o.top_p < 1]:
        index = upload(rows, scores.device)
        kept = _top(scores[index], best[index], temperature[index], [options[r] for r in rows])
        result.index_copy_(0, index, result[index].masked_fill_(~kept, -math.inf))
    return result


def _top(scores: Tensor, best: Tensor, temperature: Tensor, options: list[Sampling]) -> Tensor:
    """Which tokens top_k and top_p keep. Of tokens with equal scores, the lowest ids stay."""
    vocab_size = scores.shape[1]
    limits = [min(o.top_k or vocab_size, vocab_size) for o in options]
    ranked = scores.topk(max(limits), dim=1).values
    limit = upload(limits, scores.device)[:, None]
    mass = ((ranked - best) / temperature).exp_().cumsum(dim=1)
    share = _column((o.top_p if 0 < o.top_p < 1 else math.inf for o in options), scores)
    short = mass < share * mass.gather(1, limit - 1)
    count = torch.minimum(short.sum(dim=1, keepdim=True) + 1, limit)
    least = ranked.gather(1, count - 1)
    above, tied = scores > least, scores == least
    return above | (tied & (tied.cumsum(dim=1) <= count - above.sum(dim=1, keepdim=True)))


def gumbel_noise(sequences: list[Sequence], vocab_size: int, device: torch.device) -> Tensor:
    """Finite noise for every token id, at each sequence's next position."""
    counters = (struct.pack("<QQ", s.sampling.seed, len(s.token_ids)) for s in sequences)
    keys = [struct.unpack("<3I", hashlib.blake2b(c, digest_size=12).digest()) for c in counters]
    bits = torch.arange(vocab_size, device=device).repeat(len(sequences), 1)
    # 32-bit values times 31-bit odd multipliers: int64 never overflows, on any device.
    for key, multiplier in zip(
        upload(keys, device).split(1, dim=1),  # type: ignore[no-untyped-call]
        (0x6A09E667, 0x3C6EF373, 0x510E527F),
        strict=True,
    ):
        bits.bitwise_xor_(key).mul_(multiplier).bitwise_and_(0xFFFFFFFF)
        bits.bitwise_xor_(bits >> 16)
    # The winning noise comes from values near 0, where float32 keeps all 32 bits.
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _logprobs(logits: Tensor, tokens: Tensor, asking: dict[int, Sequence]) -> list[Tensor]:
    """The four columns of `_entries`, for the sequences in those rows."""
    index = upload(list(asking), logits.device)
    logprobs = _without_nan(_without_nan(logits[index]).log_softmax(dim=1))
    chosen = logprobs.gather(1, tokens[index, None])
    ranks = (logprobs > chosen).sum(dim=1) + 1
    most = max(s.sampling.logprobs for s in asking.values())
    top = logprobs.topk(min(most, logits.shape[1]), dim=1)
    return [chosen[:, 0], ranks, top.indices, top.values]


def _entries(sequences: Iterable[Sequence], columns: list[list[Any]]) -> dict[int, Logprobs]:
    return {
        sequence.id: Logprobs(
            sequence_id=sequence.id,
            logprob=logprob,
            rank=rank,
            top_token_ids=ids[: sequence.sampling.logprobs],
            top_logprobs=values[: sequence.sampling.logprobs],
        )
        for sequence, logprob, rank, ids, values in zip(sequences, *columns, strict=True)
    }


def _without_nan(scores: Tensor) -> Tensor:
    return scores.nan_to_num(nan=-math.inf, posinf=_HUGE, neginf=-math.inf)


def _column(values: Iterable[float], like: Tensor) -> Tensor:
    return upload(list(values), like.device, np.float32)[:, None]
