"""Ragged rows, and the plain attention that kernels are held to."""

import torch
from hypothesis import strategies as st

from tests.workers.backends.torch.driver import sequence
from workers.backends.torch.attention import (
    Attention,
)
from workers.sequence import Row


def on_cpu(heads, kv):
    return Attention(heads, kv, torch.device("cpu"), kv.head_size**-0.5)


def row(computed, count, block_ids=()):
    owner = sequence([0] * (computed + count), block_ids)
    owner.computed = computed
    return Row(owner, count)


def spans(most_computed, most_count, most_rows):
    span = st.tuples(st.integers(0, most_computed), st.just(1) | st.integers(1, most_count))
    return st.lists(span, min_size=1, max_size=most_rows)
