"""The kernels on tensors. Their fallbacks in torch, in backends/torch, say what each one means."""

from typing import NamedTuple

import torch
from torch import Tensor

from workers.kernels.launch import constant, empty, launch, scratch, stored

DTYPES = (torch.float32, torch.bfloat16)  # of a model, and so of its gains and KV
TILE_QUERIES = 48  # tokens times the heads that share a KV head; they read its keys together


class Pages(NamedTuple):
    """Where a pass's queries find their keys."""

    tiles: Tensor  # int64 (tiles, 3): as `struct tile`
    positions: Tensor  # int64, by token
    tables: Tensor  # int32 (rows, blocks)
    block_size: int


def norm(rows: Tensor, gain: Tensor, epsilon: float, out: Tensor | None = None) -> Tensor:
    out = empty(*rows.shape) if out is None else out
    size = _row_size(rows, like=gain)
    launch(
        "norm",
        len(rows),
        {"in": rows, "gain": gain, "out": out},
        stored=_stored(gain),
        parts=size // rows.shape[-1],
        size=rows.shape[-1],
        in_stride=rows.stride(0),
        out_stride=out.stride(0),
        epsilon=epsilon,
    )
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    out = empty(len(gate_up), gate_up.shape[1] // 2)
    launch("swiglu", len(out), {"in": gate_up.contiguous(), "out": out}, size=out.shape[1])
    return out


def add(total: Tensor, term: Tensor, factor: float) -> None:
    if term.shape != total.shape or not total.is_contiguous():
        raise ValueError(f"cannot add {term.shape} to {total.shape}, strides {total.stride()}")
    tensors = {"in": term.contiguous(), "out": total}
    launch("add", len(total), tensors, size=total.shape[1], factor=factor)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    tokens, _, size = heads.shape
    tensors = {"heads": heads, "cos": cos, "sin": sin}
    count = _row_size(heads) // size
    launch("rotate", tokens, tensors, count=count, size=size, stride=heads.stride(0))


def store(cache: Tensor, slots: Tensor, kv: Tensor) -> None:
    tensors = {"in": kv, "slots": slots, "out": cache}
    size = _row_size(kv, like=cache[0])
    launch("store", len(kv), tensors, stored=_stored(cache), size=size, in_stride=kv.stride(0))


def attend(
    queries: Tensor, cache: Tensor, pages: Pages, window: int | None, scale: float
) -> Tensor:
    tokens, heads, size = queries.shape
    out = empty(tokens, _row_size(queries))
    states = min(tokens, constant("MOST_SPLIT_TOKENS")) * constant("STRANDS") * heads
    shared = scratch(tokens, states * (size + 32))
    tensors = {"tiles": pages.tiles, "positions": pages.positions, "tables": pages.tables}
    launch(
        "attend",
        tokens,
        tensors | {"queries": queries, "cache": cache, "out": out, "scratch": shared},
        stored=_stored(cache),
        heads=heads,
        kv_heads=cache.shape[1] // 2,
        size=size,
        query_stride=queries.stride(0),
        table_stride=pages.tables.stride(0),
        block_size=pages.block_size,
        window=window or 0,
        scale=scale,
    )
    return out


def _stored(tensor: Tensor) -> int:
    if tensor.dtype not in DTYPES:
        raise ValueError(f"no kernel takes {tensor.dtype} here")
    return stored(tensor)


def _row_size(rows: Tensor, like: Tensor | None = None) -> int:
    """Rows may lie apart, but C reads each as one run."""
    row = rows[0]
    if not row.is_contiguous() or (like is not None and like.shape != row.shape):
        raise ValueError(f"no kernel takes rows of {row.shape} with strides {row.stride()} here")
    return row.numel()
