"""Mends vLLM's RoPE kernel for the cpu, which takes the last axis but one to be the tokens'.

Given (tokens, heads, dim), as DeepSeek's attention passes it, it silently turns the wrong rows.
"""

from typing import Any

from torch import Tensor
from vllm import _custom_ops as ops

_kernel = ops.rotary_embedding


def install() -> None:
    ops.rotary_embedding = _with_a_row_for_each_token


def _with_a_row_for_each_token(
    positions: Tensor, query: Tensor, key: Tensor | None, *arguments: Any, **options: Any
) -> None:
    given = query, key
    rows = [
        each if each is None or each.ndim == 2 else each.clone().reshape(positions.numel(), -1)
        for each in given
    ]
    _kernel(positions, *rows, *arguments, **options)
    for each, turned in zip(given, rows, strict=True):
        if each is not None and turned is not None and turned is not each:
            each.copy_(turned.view(each.shape))
