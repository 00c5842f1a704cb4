"""What the warm-up tries on an accelerator, before a request depends on it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workers.backends.torch.attention import AttentionPlan
from workers.backends.torch.kv_cache import KvCache, store
from workers.backends.torch.paged import PagedBatch, PagedKernel
from workers.distributed.groups import Group
from workers.platform.device import synchronize
from workers.platform.tensors import upload
from workers.sequence import dummy_row

# Of a row's length. Well above the rounding of bfloat16, and well below a wrong key's effect.
_TOLERANCE = 0.05
_WINDOW = 3  # so short that one key more or less shows


def run_on_all_ranks(mesh: Group, device: torch.device, test: Callable[[], object]) -> str | None:
    """Why the test failed, if it did on any rank."""
    failure = None
    try:
        test()
        synchronize(device.type)
    except Exception as error:
        failure = " ".join(str(error).split()) or type(error).__name__
    failed = mesh.all_gather(upload([failure is not None], device)).flatten().tolist()
    return failure or (f"see the log of rank {failed.index(1)}" if any(failed) else None)


def check_kernel(kernel: PagedKernel, has_window: bool) -> None:
    """Against plain attention, in scattered blocks whose unused slots hold NaN."""
    attention = kernel.attention
    kv, device = replace(attention.kv, layers=1), attention.device
    if lacking := kernel.needs(has_window):
        raise ValueError(f"it needs {lacking}")
    size, generator = kv.block_size, torch.Generator().manual_seed(0)
    lengths, tables = [2, size, 2 * size + 3], np.array([[4, 6, 6], [0, 6, 6], [5, 1, 3]])

    def random(count: int, heads: int) -> Tensor:
        return torch.randn(count, heads, kv.head_size, generator=generator).to(device, kv.dtype)

    cache = KvCache(kv, 6, device).layers[0].fill_(math.nan)
    rows = []
    for length, table in zip(lengths, tables, strict=True):
        slots = table[np.arange(length) // size] * size + np.arange(length) % size
        store(cache, upload(slots, device), random(length, 2 * kv.kv_heads))
        rows.append(dummy_row([0] * length, table.tolist()))
    # Whatever the model's scale, scores then vary by about 1, and every key counts.
    queries = random(len(rows), attention.heads) / (attention.scale * kv.head_size**0.5)
    metadata = PagedBatch.of(rows, kernel, 6).metadata
    errors = [
        error(
            kernel(queries, cache, metadata, window),
            AttentionPlan(attention, rows, window).attend(queries, cache),
        )
        for window in ([None, _WINDOW] if has_window else [None])
    ]
    require_small(errors, "it differs from plain attention")


def error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row, as a share of its length."""
    found, expected = found.cpu().float(), expected.cpu().float()
    shares = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return float(shares.nan_to_num(nan=math.inf, posinf=math.inf).max())


def require_small(errors: list[float], complaint: str) -> None:
    if max(errors) > _TOLERANCE:
        raise ValueError(f"{complaint} by {max(errors):.0%}")
