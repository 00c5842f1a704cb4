"""Each cpu kernel against its twin in torch, on every instruction set that this machine has."""

import importlib
import platform
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.checkpoints import tiny_checkpoint
from tests.workers.backends.torch.driver import dense, generate, sequence, start
from tests.workers.backends.torch.rows import on_cpu, row, spans
from workers import kernels
from workers.backends.torch import linear
from workers.backends.torch.batch import Batch, KernelBatch
from workers.backends.torch.kv_cache import KvShape
from workers.backends.torch.rope import rotate
from workers.kernels import launch
from workers.kernels.buffers import BufferPool

ISAS = {"AVX512": ["AVX2", "AVX512"], "AVX2": ["AVX2"], None: []}[launch.isa]
seeded = settings(derandomize=True, deadline=None, max_examples=30)
on_each_isa = pytest.mark.parametrize("isa", ISAS)


@contextmanager
def using(isa, threads=1):
    """None is torch. Each use draws the same random numbers."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    with mock.patch.object(launch, "isa", isa), torch.random.fork_rng():
        torch.manual_seed(0)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def compare(isa, compute, **tolerances):
    with using(isa, threads=3):
        ours = compute()
    with using(None):
        torch.testing.assert_close(ours, compute(), equal_nan=True, **tolerances)


def among_nans(*shape):
    """Rows that lie apart, so that a kernel that reads past one gives a NaN."""
    whole = torch.full((shape[0], shape[1] + 3, *shape[2:]), torch.nan)
    return whole, whole[:, 1 : 1 + shape[1]].normal_()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")
def test_the_kernels_were_built():
    """Their build is optional, so a mistake in it would only make all else slow."""
    assert importlib.import_module("workers.kernels._native").lib is launch.lib


@on_each_isa
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@seeded
@given(st.integers(1, 140), st.integers(1, 100), st.integers(1, 200), st.booleans())
def test_linear(isa, stored, rows, inputs, outputs, has_bias):
    def compute():
        weight = torch.randn(outputs, inputs).to(stored)
        bias = torch.randn(outputs) if has_bias else None
        product = linear.Linear(weight if launch.isa else weight.float(), bias, torch.float32)
        return product(among_nans(rows, inputs)[1])

    compare(isa, compute, atol=3e-5, rtol=1e-5)


@on_each_isa
def test_a_rows_product_is_the_same_in_any_batch_and_on_any_threads(isa):
    with using(isa):
        product, rows = linear.Linear(torch.randn(200, 301)), torch.randn(150, 301)
        alone = torch.cat([product(each) for each in rows.split(1)])
    with using(isa, threads=3):
        assert torch.equal(product(rows), alone)


@on_each_isa
@seeded
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 70))
def test_norms_rotation_and_sums(isa, rows, heads, half):
    def compute():
        normed = linear.norm(among_nans(rows, half)[1], torch.randn(half), 0.01)
        linear.add(normed, among_nans(rows, half)[1], 0.22)
        whole, part = among_nans(rows, heads, 2 * half)
        linear.norm_heads(part, torch.randn(heads, 2 * half), 0.01)
        rotate(part, torch.randn(2, rows, 1, 2 * half).unbind())
        return normed, whole

    compare(isa, compute)


@on_each_isa
def test_swiglu_over_all_magnitudes(isa):
    gates = torch.cat([torch.linspace(-120, 120, 9999), torch.tensor([0, 1e30, -1e30, torch.nan])])
    gate_up = torch.stack([gates.repeat(3, 1), torch.full((3, len(gates)), 1.5)], dim=1).flatten(1)
    compare(isa, lambda: linear.swiglu(gate_up), atol=1e-30, rtol=1e-6)


@on_each_isa
@seeded
@given(
    spans(100, 40, 4),
    st.none() | st.integers(1, 70),
    st.sampled_from([1, 3, 7, 40]),
    st.sampled_from([2, 22, 64, 80, 128]),
    st.sampled_from([1, 5, 16]),
)
@example([(99, 1), (60, 40)], 1, 1, 128, 16)
@example([(99, 1)], None, 3, 64, 16)  # its keys are parted among the threads
@example([(0, 1)], None, 3, 22, 5)  # and some get none
def test_attention_stores_and_reads_only_its_own_slots(isa, spans, window, sharing, size, block):
    def compute():
        attention = on_cpu(2 * sharing, KvShape(1, block, 2, size, torch.float32))
        tables = torch.randperm(4 * 140).view(4, 140)
        cache, rows = torch.full((4 * 140 * block, 4, size), torch.nan), []
        for (computed, count), table in zip(spans, tables, strict=False):
            rows.append(row(computed, count, table.tolist()))
            slots = (table[:, None] * block + torch.arange(block)).flatten()
            seen = slots[max(0, computed + 1 - (window or 999)) : computed]
            cache[seen] = torch.randn(len(seen), 4, size)
        qkv = 2 * torch.randn(sum(count for _, count in spans), 2 * sharing + 4, size)
        batch = (KernelBatch if launch.isa else Batch)(rows, attention, {window})
        return batch.attend(qkv, window, cache), cache

    compare(isa, compute, atol=5e-5, rtol=1e-5)


def test_a_pool_lends_memory_again_only_once_every_view_of_it_is_gone():
    pool = BufferPool()
    view = pool.lend(8).fill_(1)[2:]
    other = pool.lend(8).fill_(2)
    assert view.tolist() == [1] * 6
    del view
    assert (pool.lend(8)[0], other[0], len(pool.owned)) == (1, 2, 2)


@on_each_isa
def test_shapes_that_would_overrun_memory_are_refused(isa):
    rows = torch.ones(2, 8)
    with using(isa):
        for call in (
            lambda: kernels.Matrix(torch.ones(4, 9), None)(rows),
            lambda: kernels.norm(rows, torch.ones(7), 0.1),
            lambda: kernels.add(rows, torch.ones(1, 8), 1),
            lambda: kernels.store(torch.ones(4, 7), torch.tensor([0, 1]), rows),
            lambda: kernels.rotate(torch.ones(2, 4, 2).mT, rows, rows),
        ):
            with pytest.raises(ValueError, match=r"8|4"):
                call()


@on_each_isa
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_replayed_decode_is_eager_decode_as_rows_leave_and_tables_grow(isa, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family)

    def compute(options=""):
        backend = start(folder, block_size=2, backend_options=options)
        vocabulary = backend.config.vocab_size
        owners = [
            sequence(range(i + 1, 2 * i + 3), range(i, 120, 3), id=i, logprobs=vocabulary)
            for i in range(3)
        ]
        turns = [owners, owners[1:], owners[:2], owners[::-1]]
        found = [generate(backend, some, 5) for some in turns]
        return torch.cat([dense(entries) for each in found for entries in each.values()])

    spy = {"autospec": True, "side_effect": kernels.Graph.replay}
    with using(isa, threads=3), mock.patch.object(kernels.Graph, "replay", **spy) as replay:
        eager = compute('{"enforce_eager": true}')
        assert not replay.called
        assert torch.equal(compute(), eager)
    assert replay.call_count == 20  # the warm-up, and every pass but the prefill
    compare(isa, compute, atol=1e-3, rtol=0)
