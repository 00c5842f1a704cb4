"""The draw in Triton, for cuda and npu. docs/architecture.md has the method.

`survey` reads the logits once, spread over the whole device however few the rows are. `decide` has
a program for each row, which reads again only the blocks that can matter.

triton-ascend has no unsigned types or float64, and compares integers one by one. So hashes are
int32, and ids and counts are float32. It is Triton 3.2, whose functions take no tuples.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.platform.tensors import upload
from workers.sampling.options import OPTIONS
from workers.sequence import NOT_FINITE

# An AI core holds a block's temporaries in 192 KiB, and runs its programs one after another.
_BLOCK = {"npu": 1024}
_PROGRAMS = {"npu": 1024}
_USUAL_BLOCK, _USUAL_PROGRAMS = 4096, 1 << 16

_WORDS = tl.constexpr(OPTIONS.itemsize // 4)
_SLOT, _FORCED, _TOP_K, _TOP_P, _LOG_MIN_P, _TEMPERATURE, _REPETITION = (
    tl.constexpr(OPTIONS.fields[name][1] // 4)  # type: ignore[index]
    for name in ("slot", "forced", "top_k", "top_p", "log_min_p", "temperature", "repetition")
)
_INF = tl.constexpr(float("inf"))
_HUGE = tl.constexpr(torch.finfo(torch.float32).max)
_SLACK = tl.constexpr(1e-3)  # far more than a bound can be off by rounding
_MAX_HALVINGS = tl.constexpr(48)
_NOT_FINITE = tl.constexpr(NOT_FINITE)


def pick(logits: Tensor, options: np.ndarray, table: Tensor) -> Tensor:
    (rows, size), device = logits.shape, logits.device
    block = _BLOCK.get(device.type, _USUAL_BLOCK)
    blocks = -(-size // block)
    words = upload(options.view(np.int32), device, np.int32)
    notes = torch.empty((rows, 4, blocks), dtype=torch.float32, device=device)
    tokens = torch.empty(rows, dtype=torch.int64, device=device)
    inputs = logits, logits.stride(0), words, words.view(torch.float32), table, notes
    parts = max(1, min(blocks, _PROGRAMS.get(device.type, _USUAL_PROGRAMS) // rows))
    # A fused multiply-add would round a penalty otherwise than torch does.
    settings = {"SIZE": size, "BLOCK": block, "BLOCKS": blocks, "enable_fp_fusion": False}
    survey[rows, parts](*inputs, **settings, num_warps=8)
    lanes = max(16, 1 << (blocks - 1).bit_length())
    decide[rows,](*inputs, tokens, **settings, LANES=lanes, num_warps=16)
    return tokens


@triton.jit
def _real(value: tl.constexpr):
    return tl.full([], value, tl.float32)


@triton.jit
def _source(logits, stride, words, reals, table, SIZE: tl.constexpr):
    """What `_read` needs of this program's row. The divisor is 0 if it has no penalty."""
    row, slot = tl.program_id(0).to(tl.int64), tl.load(words + _SLOT)
    divisor = tl.where(slot >= 0, tl.load(reals + _REPETITION), 0.0)
    return logits + row * stride, table + slot.to(tl.int64) * SIZE, divisor


@triton.jit
def _load(values, ids, SIZE: tl.constexpr):
    return tl.load(values + ids, mask=ids < SIZE, other=-_INF).to(tl.float32)


@triton.jit
def _penalized(scores, deductions, divisor, ids, SIZE: tl.constexpr):
    deduction = tl.load(deductions + ids, mask=ids < SIZE, other=_INF)
    new = tl.where(scores > 0, tl.div_rn(scores, divisor), scores * divisor) - deduction
    return tl.where(deduction < _INF, tl.minimum(new, _HUGE), scores)


@triton.jit
def _read(values, deductions, divisor, block, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A block's ids, and their scores after the penalties."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = _load(values, ids, SIZE)
    if divisor > 0:
        scores = _penalized(scores, deductions, divisor, ids, SIZE)
    return ids, scores


@triton.jit
def _mixed(bits, key, multiplier: tl.constexpr):
    bits = (bits ^ key) * multiplier
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _uniform(ids, words):
    bits = _mixed(ids, tl.load(words), 0x6A09E667)
    bits = _mixed(bits, tl.load(words + 1), 0x3C6EF373)
    bits = _mixed(bits, tl.load(words + 2), 0x510E527F)
    unsigned = ((bits >> 16) & 0xFFFF).to(tl.float32) * 65536.0 + (bits & 0xFFFF).to(tl.float32)
    return tl.minimum((unsigned + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _noise(uniform):
    # Triton has no log1p. For a small u, -log(1 - u) is the series of 2 atanh(u / (2 - u)).
    z = uniform / (2 - uniform)
    square = z * z
    series = 2 * z * (1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square / 9))))
    return -tl.log(tl.where(uniform < 0.25, series, -tl.log(1 - uniform)))


@triton.jit
def _tempered(scores, best, temperature):
    return tl.div_rn(scores - best, temperature)


@triton.jit
def _is_ahead(ids, scores, cut_score, cut_id):
    """Tokens are ranked by falling score, and then by rising id."""
    return (scores > cut_score) | ((scores == cut_score) & (ids.to(tl.float32) < cut_id))


@triton.jit
def _first(marks, ids):
    return tl.min(tl.where(marks, ids.to(tl.float32), _INF), 0)


# Compiled for any stride and alignment of the logits, so that no request waits for a compiler.
@triton.jit(do_not_specialize=["logits", "stride"])
def survey(
    logits, stride, words, reals, table, notes,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """Notes each block's peak, and relative to that its mass and a bound on its noisy scores.

    The fourth note is its top logit before the penalties, which is +inf if it has a NaN.
    """
    row = tl.program_id(0)
    words, reals, notes = words + row * _WORDS, reals + row * _WORDS, notes + row * 4 * BLOCKS
    values, deductions, divisor = _source(logits, stride, words, reals, table, SIZE)
    temperature = tl.load(reals + _TEMPERATURE)
    for block in range(tl.program_id(1), BLOCKS, tl.num_programs(1)):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        scores = _load(values, ids, SIZE)
        peak = tl.max(tl.where(scores < _INF, scores, _INF), 0)
        tl.store(notes + 3 * BLOCKS + block, peak)
        if divisor > 0:
            scores = _penalized(scores, deductions, divisor, ids, SIZE)
            peak = tl.max(scores, 0)
        tl.store(notes + block, peak)
        if temperature > 0:
            weights = tl.exp((scores - tl.maximum(peak, -_HUGE)) / temperature)
            tl.store(notes + BLOCKS + block, tl.sum(weights, 0))
            # Noise is less than -log(uniform).
            tl.store(notes + 2 * BLOCKS + block, tl.max(weights / _uniform(ids, words), 0))


@triton.jit
def _winner(
    values, deductions, divisor, words, bounds, lanes, best, temperature, log_min_p,
    cut_score, cut_id, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The token ahead of the cut that noise lifts highest, and the bounds as they now are."""
    record, found_score, found_id = _real(-_HUGE), best, _real(0)
    waiting = bounds
    most = tl.max(waiting, 0)
    while most + _SLACK > record:
        block = _first(waiting == most, lanes)
        ids, scores = _read(values, deductions, divisor, block.to(tl.int32), SIZE, BLOCK)
        tempered = _tempered(scores, best, temperature)
        is_kept = _is_ahead(ids, scores, cut_score, cut_id) & (tempered >= log_min_p)
        lifted = tl.where(is_kept, tempered + _noise(_uniform(ids, words)), -_INF)
        top = tl.max(lifted, 0)
        if top >= record:
            token = _first(lifted == top, ids)
            if (top > record) | (token < found_id):
                record, found_id = top, token
                found_score = tl.max(tl.where(ids.to(tl.float32) == token, scores, -_INF), 0)
        bounds = tl.where(lanes == block, top, bounds)
        waiting = tl.where(lanes == block, -_INF, waiting)
        most = tl.max(waiting, 0)
    return found_score, found_id, bounds


@triton.jit
def _tally(
    values, deductions, divisor, peaks, lanes, best, temperature, cut_score, cut_id,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The count and the mass of the tokens ahead of the cut, and the scores on its two sides."""
    count, mass = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    last_in, first_out = tl.full([BLOCK], _INF, tl.float32), tl.full([BLOCK], -_INF, tl.float32)
    block = _first(peaks >= cut_score, lanes)
    while block < _INF:
        ids, scores = _read(values, deductions, divisor, block.to(tl.int32), SIZE, BLOCK)
        is_in = _is_ahead(ids, scores, cut_score, cut_id)
        count += tl.where(is_in, 1.0, 0.0)
        mass += tl.where(is_in, tl.exp((scores - best) / temperature), 0.0)
        last_in = tl.minimum(last_in, tl.where(is_in, scores, _INF))
        first_out = tl.maximum(first_out, tl.where(is_in, -_INF, scores))
        block = _first((peaks >= cut_score) & (lanes > block), lanes)
    skipped = tl.max(tl.where(peaks < cut_score, peaks, -_INF), 0)
    first_out_of_all = tl.maximum(tl.max(first_out, 0), skipped)
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(last_in, 0), first_out_of_all


@triton.jit
def _is_short_of_top_k(
    values, deductions, divisor, peaks, lanes, best, temperature, ahead, top_k, top_p,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Whether `ahead` is short of top_p of the top_k tokens' mass.

    The top_k-th score lies from `low` to `high`, and all but `left` of those tokens outscore
    `high`. That is narrowed only until both ends give the same answer.
    """
    low, high, low_weight, high_weight = _real(-_INF), best, _real(0), _real(1)
    left, above, halvings = top_k, _real(0), _real(0)
    while (
        (ahead >= top_p * (above + left * low_weight))
        & (ahead < top_p * (above + left * high_weight))
        & (halvings < _MAX_HALVINGS)
    ):
        pivot = best + temperature * tl.log((low_weight + high_weight) / 2)
        pivot = tl.where((low < pivot) & (pivot <= high), pivot, high)
        count, mass, last_in, first_out = _tally(
            values, deductions, divisor, peaks, lanes, best, temperature, pivot, _real(SIZE),
            SIZE, BLOCK,
        )  # fmt: skip
        if count >= top_k:
            low, low_weight = last_in, tl.exp((last_in - best) / temperature)
        else:
            high, high_weight = first_out, tl.exp((first_out - best) / temperature)
            left, above = top_k - count, mass
        halvings += 1
    return ahead < top_p * (above + left * low_weight)


@triton.jit(do_not_specialize=["logits", "stride"])
def decide(
    logits, stride, words, reals, table, notes, tokens,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    words, reals, notes = words + row * _WORDS, reals + row * _WORDS, notes + row * 4 * BLOCKS
    values, deductions, divisor = _source(logits, stride, words, reals, table, SIZE)
    temperature = tl.load(reals + _TEMPERATURE)
    blocks = tl.arange(0, LANES)
    lanes, is_block = blocks.to(tl.float32), blocks < BLOCKS
    peaks = tl.load(notes + blocks, mask=is_block, other=-_INF)
    best = tl.max(peaks, 0)
    top = tl.max(tl.load(notes + 3 * BLOCKS + blocks, mask=is_block, other=-_INF), 0)
    is_finite = tl.abs(top) < _INF
    # A row that is not finite skips the search, whose loops a NaN could keep from ending.
    token = tl.where(is_finite, tl.load(words + _FORCED).to(tl.float32), 0.0)
    if (token < 0) & ((temperature == 0) | (best == -_INF)):
        ids, scores = _read(
            values, deductions, divisor, _first(peaks == best, lanes).to(tl.int32), SIZE, BLOCK
        )
        token = _first(scores == best, ids)
    if token < 0:
        top_k, top_p = tl.load(words + _TOP_K).to(tl.float32), tl.load(reals + _TOP_P)
        log_min_p = tl.load(reals + _LOG_MIN_P)
        levels = _tempered(peaks, best, temperature)
        whole = tl.sum(
            tl.load(notes + BLOCKS + blocks, mask=is_block, other=0.0) * tl.exp(levels), 0
        )
        bounds = levels + tl.log(tl.load(notes + 2 * BLOCKS + blocks, mask=is_block, other=1.0))
        bounds = tl.where(levels >= log_min_p, bounds, -_INF)
        cut_score, cut_id = _real(-_INF), _real(0)
        # The tokens that top_k and top_p keep are all ahead of one that they drop. So the cut moves
        # ahead until it is at one that is kept, as the first always is.
        while token < 0:
            bounds = tl.where(peaks >= cut_score, bounds, -_INF)
            cut_score, cut_id, bounds = _winner(
                values, deductions, divisor, words, bounds, lanes, best, temperature, log_min_p,
                cut_score, cut_id, SIZE, BLOCK,
            )  # fmt: skip
            token = cut_id
            if (top_k < SIZE) | (top_p < 1):
                count, ahead, _, _ = _tally(
                    values, deductions, divisor, peaks, lanes, best, temperature,
                    cut_score, cut_id, SIZE, BLOCK,
                )  # fmt: skip
                is_kept = count < top_k
                if is_kept & (count > 0) & (top_p < 1):
                    if top_k < SIZE:
                        is_kept = _is_short_of_top_k(
                            values, deductions, divisor, peaks, lanes, best, temperature,
                            ahead, top_k, top_p, SIZE, BLOCK,
                        )  # fmt: skip
                    else:
                        is_kept = ahead < top_p * whole
                token = tl.where(is_kept, cut_id, -1.0)
    tl.store(tokens + row, tl.where(is_finite, token, _NOT_FINITE).to(tl.int32).to(tl.int64))
