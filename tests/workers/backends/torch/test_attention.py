"""Tiles and groups: little padding, bounded memory, and the same result however they fall."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stepring.v1.executor_pb2 import Limits
from stepring.v1.worker_pb2 import Spec
from tests.checkpoints import tiny_checkpoint
from tests.workers.backends.torch.driver import start
from tests.workers.backends.torch.rows import on_cpu, row, spans
from workers.backends.torch.attention import (
    AttentionPlan,
    Bounds,
    cut_tiles,
    group_tiles,
)
from workers.backends.torch.context_parallel import ContextParallelAttention
from workers.backends.torch.kv_cache import KvShape
from workers.backends.torch.shard import Heads
from workers.distributed.groups import Group, Groups
from workers.placement import Placement


@settings(derandomize=True, deadline=None, max_examples=60)
@given(spans(5000, 1000, 40), st.none() | st.integers(1, 600))
def test_groups_keep_their_bounds_and_pad_little(spans, window):
    attention = on_cpu(6, KvShape(1, 4, 2, 8, torch.float32))
    attention.bounds = bounds = Bounds(keys=4000, pairs=100_000)
    groups = group_tiles(cut_tiles([row(*span) for span in spans], window, attention), bounds)
    tokens = [t.offset + i for group in groups for t in group for i in range(t.queries)]
    assert sorted(tokens) == list(range(sum(count for _, count in spans)))
    for group in groups:
        queries, keys = max(t.queries for t in group), max(t.keys for t in group)
        assert all(queries <= 2 * t.queries and keys <= max(2 * t.keys, 64) for t in group)
        assert len(group) == 1 or len(group) * keys <= bounds.keys
        assert len(group) * queries * keys <= bounds.pairs


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    spans(100, 40, 6),
    st.none() | st.integers(1, 50),
    st.builds(Bounds, st.integers(1, 800), st.integers(1, 9000), st.sampled_from([0, 2000, 2**20])),
)
def test_any_grouping_gives_plain_attention_and_reads_no_other_slot(spans, window, bounds):
    random = torch.Generator().manual_seed(0)
    attention = on_cpu(6, KvShape(1, 4, 2, 8, torch.float32))
    attention.bounds = bounds
    cache = torch.full((6 * 35 * 4, 4, 8), torch.nan)
    tables = torch.randperm(6 * 35, generator=random).view(6, 35)
    rows, queries, expected = [], [], []
    for (computed, count), table in zip(spans, tables, strict=False):
        rows.append(row(computed, count, table.tolist()))
        slots = (table[:, None] * 4 + torch.arange(4)).flatten()
        seen = slots[max(0, computed + 1 - (window or 999)) : computed + count]
        cache[seen] = torch.randn(len(seen), 4, 8, generator=random)
        for end in range(computed + 1, computed + count + 1):
            kv = cache[slots[max(0, end - (window or end)) : end]].repeat_interleave(3, dim=1)
            queries.append(torch.randn(6, 8, generator=random))
            weights = ((kv[:, :6] * queries[-1]).sum(2, keepdim=True) / 8**0.5).softmax(0)
            expected.append((weights * kv[:, 6:]).sum(0).flatten())
    output = AttentionPlan(attention, rows, window).attend(torch.stack(queries), cache)
    torch.testing.assert_close(output, torch.stack(expected))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(spans(60, 30, 4), st.none() | st.integers(1, 20), st.integers(2, 5), st.integers(1, 3000))
def test_pools_see_each_key_once_and_no_stale_slot(spans, window, pools, pairs):
    """Zero queries weigh all keys alike, so a pool's output counts its keys and averages them."""
    rows = [row(*span, range(45 * i, 45 * i + 45)) for i, span in enumerate(spans)]
    ends = [end for computed, count in spans for end in range(computed + 1, computed + count + 1)]
    for pool in range(pools):
        groups = Groups(Spec(), Placement(0, 1, 0, 1, 0))
        groups.kv_pools = Group(tuple(range(pools)), pool)
        kv = KvShape(1, 2 * pools, 1, 1, torch.float32)
        attention = ContextParallelAttention(
            [Heads(range(2), range(1))], kv, groups, torch.device("cpu"), 1
        )
        attention.bounds = Bounds(keys=100, pairs=pairs)
        cache = torch.full((4, 90, 2, 1), torch.nan)
        for slots, (computed, count) in zip(cache, spans, strict=False):
            for position in range(max(0, computed + 1 - (window or 999)), computed + count):
                if position % pools == pool:
                    slots[position // pools] = position
        plan = AttentionPlan(attention, rows, window)
        output = plan.attend(torch.zeros(len(ends), 2, 1), cache.flatten(0, 1))
        seen = [[p for p in range(end)[-(window or end) :] if p % pools == pool] for end in ends]
        expected = torch.tensor([[sum(each) / max(len(each), 1), len(each)] for each in seen])
        expected[:, 1].log_()
        torch.testing.assert_close(output, expected.repeat(1, 2))


@pytest.mark.parametrize("chunk", [[], [(0, 200)]])
def test_operations_do_not_grow_with_the_batch(tmp_path, chunk):
    eager = '{"enforce_eager": true}'  # or the smaller batch would count a graph's recording
    settings = {"limits": Limits(max_step_tokens=1024, max_step_sequences=51), "kv_blocks": 1024}
    backend = start(tiny_checkpoint(tmp_path, "llama"), backend_options=eager, **settings)

    class Counter(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    def operations(decodes):
        spans = [(70 + i, 1) for i in range(decodes)] + chunk
        with Counter() as counter:
            backend.run([row(*s, range(16 * i, 16 * i + 16)) for i, s in enumerate(spans)])
        return counter.calls

    assert operations(50) == operations(2) > 0


def test_many_long_contexts_stay_within_the_memory_set_aside():
    attention = on_cpu(8, KvShape(1, 16, 8, 64, torch.float32))
    rows = [row(2999, 1, range(188)) for _ in range(100)]
    cache, queries = torch.ones(188 * 16, 16, 64), torch.ones(100, 8, 64)
    AttentionPlan(attention, rows[:2], None).attend(queries[:2], cache)

    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    AttentionPlan(attention, rows, None).attend(queries, cache)
    assert peak_bytes() - before < attention.scratch_bytes(100, 100, 3000)
