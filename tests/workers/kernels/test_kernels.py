"""Each cpu kernel against its twin in torch, on every instruction set that this machine has."""

import importlib
import platform
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.workers.backends.torch.driver import dense, generate, sequence, start
from tests.workers.backends.torch.rows import on_cpu, row, spans
from workers import kernels
from workers.backends.torch import linear
from workers.backends.torch.batch import Batch
from workers.backends.torch.kernel_batch import KernelBatch
from workers.backends.torch.kv_cache import KvShape
from workers.backends.torch.rope import rotate
from workers.kernels import launch
from workers.kernels.buffers import BufferPool
from workers.sequence import Row

ISAS = launch.ISAS[: launch.ISAS.index(launch.isa) + 1] if launch.isa else ()
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
EXACTLY = {"atol": 0, "rtol": 0, "equal_nan": True}
SPY = {"autospec": True, "side_effect": kernels.Graph.replay}
seeded = settings(derandomize=True, deadline=None, max_examples=15)
on_each_isa = pytest.mark.parametrize("isa", ISAS)
# The later ones differ only in the matrix product.
on_each_width = pytest.mark.parametrize("isa", ISAS[:2])
in_each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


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


@pytest.mark.skipif(launch.isa is None, reason="there are no kernels")
def test_the_best_instructions_are_used_unless_less_is_asked_for(monkeypatch):
    flags = Path("/proc/cpuinfo").read_text().split()
    names = {"avx2": "AVX2", "avx512bw": "AVX512", "avx512_bf16": "AVX512_BF16", "amx_bf16": "AMX"}
    present = [name for flag, name in names.items() if flag in flags]
    assert launch.isa == present[-1]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx512")
    assert launch._best_isa() == present[:2][-1]


PRODUCTS = [
    pytest.param(isa, stored, dtype, id=f"{isa}-{stored}-{dtype}")
    for isa in ISAS
    for stored, dtype in [
        *[(torch.float32, torch.float32), (torch.float16, torch.float32)] * (isa in ISAS[:2]),
        (torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.bfloat16),
    ]
]


@pytest.mark.parametrize(("isa", "stored", "dtype"), PRODUCTS)
@seeded
@given(st.integers(1, 140), st.integers(1, 100), st.integers(1, 200), st.booleans())
@example(1030, 33, 33, True)  # in slabs
@example(150, 3000, 70, False)  # and blocks
def test_linear_is_as_exact_as_float32(isa, stored, dtype, rows, inputs, outputs, has_bias):
    """Except that bfloat16 instructions round the inputs of a model in bfloat16."""
    with using(isa, threads=3):
        weight, bias = torch.randn(outputs, inputs).to(stored), torch.randn(outputs).to(dtype)
        given = among_nans(rows, inputs)[1]
        found = linear.Linear(weight, bias if has_bias else None, dtype)(given)
    if isa in ISAS[2:]:
        given = given.to(dtype)
    expected = given.double() @ weight.double().T + bias.double() * has_bias
    torch.testing.assert_close(found.double(), expected, atol=3e-7 * inputs + 1e-6, rtol=0)


@on_each_isa
def test_every_bit_of_a_float32_input_counts(isa):
    with using(isa):
        given = torch.randn(7, 70) * torch.logspace(-25, 37, 70)
        given[0, 0] = torch.finfo(torch.float32).max
        product = linear.Linear(torch.eye(70, dtype=torch.bfloat16), None, torch.float32)
        assert torch.equal(product(given), given)


@on_each_isa
@in_each_dtype
def test_a_rows_product_is_the_same_in_any_batch_and_on_any_threads(isa, dtype):
    with using(isa):
        product = linear.Linear(torch.randn(200, 301).bfloat16(), None, dtype)
        rows = torch.randn(150, 301)
        rows[7, 3] = torch.nan
        alone = torch.cat([product(each) for each in rows.split(1)])
    with using(isa, threads=3):
        for count in (*range(2, 18), 33, 150):
            torch.testing.assert_close(product(rows[:count]), alone[:count], **EXACTLY)


@on_each_width
@seeded
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 70), DTYPES)
def test_norms_rotation_and_sums(isa, rows, heads, half, dtype):
    def gains(*shape):
        return torch.randn(shape).to(dtype).to(dtype if launch.isa else torch.float32)

    def compute():
        normed = linear.norm(among_nans(rows, half)[1], gains(half), 0.01)
        linear.add(normed, among_nans(rows, half)[1], 0.22)
        whole, part = among_nans(rows, heads, 2 * half)
        linear.norm_heads(part, gains(heads, 2 * half), 0.01)
        rotate(part, torch.randn(2, rows, 1, 2 * half).unbind())
        return normed, whole

    compare(isa, compute)


@on_each_width
def test_swiglu_over_all_magnitudes(isa):
    gates = torch.cat([torch.linspace(-120, 120, 9999), torch.tensor([0, 1e30, -1e30, torch.nan])])
    gate_up = torch.stack([gates.repeat(3, 1), torch.full((3, len(gates)), 1.5)], dim=1).flatten(1)
    compare(isa, lambda: linear.swiglu(gate_up), atol=1e-30, rtol=1e-6)


@on_each_width
@seeded
@given(
    spans(200, 40, 4),
    st.none() | st.integers(1, 150),
    st.sampled_from([1, 3, 7, 50]),
    st.sampled_from([2, 22, 64, 80, 128]),
    st.sampled_from([1, 5, 16]),
    DTYPES,
)
@example([(99, 1), (60, 40)], 1, 1, 128, 16, torch.bfloat16)
@example([(2200, 5)], None, 3, 64, 16, torch.bfloat16)  # the threads share its keys
@example([(1080, 20)], 1050, 3, 22, 5, torch.float32)  # a strand has its first and last chunk
@example([(0, 1), (130, 1)], None, 3, 22, 5, torch.float32)  # and some get none
def test_attention_stores_and_reads_only_its_own_slots(
    isa, spans, window, sharing, size, block, dtype
):
    def compute():
        attention = on_cpu(2 * sharing, KvShape(1, block, 2, size, torch.float32))
        tables = torch.randperm(4 * 240).view(4, 240)
        cache, rows = torch.full((4 * 240 * block, 4, size), torch.nan), []
        for (computed, count), table in zip(spans, tables, strict=False):
            rows.append(row(computed, count, table.tolist()))
            slots = (table[:, None] * block + torch.arange(block)).flatten()
            seen = slots[max(0, computed + 1 - (window or 9999)) : computed]
            cache[seen] = torch.randn(len(seen), 4, size).to(dtype).float()
        qkv = 2 * torch.randn(sum(count for _, count in spans), 2 * sharing + 4, size)
        if launch.isa:
            cache = cache.to(dtype)
        else:
            qkv[:, 2 * sharing :] = qkv[:, 2 * sharing :].to(dtype)
        batch = (KernelBatch if launch.isa else Batch)(rows, attention, {window})
        return batch.attend(qkv, window, cache), cache[cache[:, 0, 0].isfinite()].float()

    compare(isa, compute, atol=5e-5, rtol=1e-5)


@on_each_width
def test_kv_is_rounded_to_bfloat16_as_torch_does(isa):
    ends = torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    starts = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    kv = (starts | ends[:, None]).view(torch.float32)
    cache = torch.empty(kv.shape, dtype=torch.bfloat16)
    with using(isa):
        kernels.store(cache, torch.arange(len(kv)), kv)
    torch.testing.assert_close(cache, kv.bfloat16(), **EXACTLY)


@on_each_width
@in_each_dtype
@pytest.mark.parametrize("window", [None, 100])
def test_a_tokens_attention_is_the_same_in_any_chunk_and_on_any_threads(isa, dtype, window):
    """Even if a later token's KV is NaN, as that of a draft may be."""
    attention, length, last = on_cpu(6, KvShape(1, 16, 2, 24, dtype)), 1100, 90
    qkv = 2 * torch.randn(length, 10, 24, generator=torch.Generator().manual_seed(0))
    qkv[-1], cache = torch.nan, torch.empty(70 * 16, 4, 24, dtype=dtype)

    def attend(start, count):
        batch = KernelBatch([row(start, count, range(70))], attention, {window})
        return batch.attend(qkv[start : start + count], window, cache)

    with using(isa):
        whole = attend(0, length)[-last:]
    assert whole[:-1].isfinite().all()
    for count, threads in (1, 1), (1, 3), (5, 3), (9, 2), (30, 3):
        with using(isa, threads):
            parts = [attend(start, count) for start in range(length - last, length, count)]
        torch.testing.assert_close(torch.cat(parts), whole, **EXACTLY)


def test_a_pool_lends_memory_again_only_once_every_view_of_it_is_gone():
    pool = BufferPool()
    view = pool.lend(8).fill_(1)[2:]
    other = pool.lend(8).fill_(2)
    assert view.tolist() == [1] * 6
    del view
    assert (pool.lend(8)[0], other[0], len(pool.owned)) == (1, 2, 2)


@on_each_width
def test_shapes_that_would_overrun_memory_are_refused(isa):
    rows = torch.ones(2, 8)
    with using(isa):
        for call in (
            lambda: linear.Linear(torch.ones(4, 9))(rows),
            lambda: kernels.norm(rows, torch.ones(7), 0.1),
            lambda: kernels.add(rows, torch.ones(1, 8), 1),
            lambda: kernels.store(torch.ones(4, 7), torch.tensor([0, 1]), rows),
            lambda: kernels.rotate(torch.ones(2, 4, 2).mT, rows, rows),
        ):
            with pytest.raises(ValueError, match=r"8|4"):
                call()


@pytest.mark.parametrize(
    ("isa", "family"), list(zip(cycle(ISAS), ["llama", "mistral", "qwen2", "qwen3"]))
)
def test_a_replay_is_an_eager_pass_as_rows_leave_and_tables_grow(isa, tmp_path, family):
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

    with using(isa, threads=3), mock.patch.object(kernels.Graph, "replay", **SPY) as replay:
        eager = compute('{"enforce_eager": true}')
        assert not replay.called
        assert torch.equal(compute(), eager)
    assert replay.call_count == 21  # the warm-up, and every pass
    compare(isa, compute, atol=1e-3, rtol=0)


@on_each_isa
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verifying_drafts_gives_the_logits_of_decoding_to_the_last_bit(isa, dtype, narrow_model):
    tokens, prompt, tables = list(range(1, 81)), 55, [range(6), range(6, 12), range(12, 18)]

    def logits(rows):
        backend.forward(rows)
        for each in rows:
            each.sequence.computed += each.count
            each.sequence.token_ids[:] = tokens[: each.sequence.computed + 1]
        return backend._logits

    def drafting(owner, count):
        return Row(owner, 1 + count, tuple(tokens[owner.computed + 1 :][:count]))

    with using(isa, threads=3):
        backend = start(narrow_model, dtype=dtype)
        alone, first, second = (sequence(tokens[:prompt], table) for table in tables)
        logits([Row(owner, prompt) for owner in (alone, first, second)])
        expected = torch.cat([logits([Row(alone, 1)]) for _ in range(24)])
        with mock.patch.object(kernels.Graph, "replay", **SPY) as replay:
            for counts in (7, 0), (1, 4), (0, 8), (8, 2):
                rows = list(map(drafting, (first, second), counts))
                wanted = [expected[r.sequence.computed - prompt :][: r.count] for r in rows]
                assert torch.equal(logits(rows), torch.cat(wanted))
    assert replay.call_count == 4
    with using(None):
        backend = start(narrow_model)
        plain = logits([Row(sequence(tokens[: prompt + 1], tables[0]), prompt + 1)])
    tolerance = 1e-3 if dtype == "float32" else 0.3
    torch.testing.assert_close(expected[:1], plain, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    """Its weights are stored in bfloat16, as those of most real models are."""
    folder = tiny_checkpoint(tmp_path_factory.mktemp("narrow"), "qwen3")
    file = folder / "model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(file).items()}, file)
    return folder
