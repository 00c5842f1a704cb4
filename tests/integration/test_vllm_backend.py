"""The vllm backend on real vLLM for the CPU, called in process and compared with transformers.

A process can load one backend. Most tests share the one in this process; the others fork theirs
from a server that has already imported vLLM, which is most of what a start costs.
"""

import json
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from stepring.v1.executor_pb2 import Limits, Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from tests.checkpoints import smollm2, tiny_checkpoint
from tests.reference import Reference
from workers import sampling
from workers.backends.base import Placement
from workers.backends.vllm import VllmBackend
from workers.backends.vllm.cache import Cache
from workers.backends.vllm.options import engine_args
from workers.errors import ConfigError, OutOfMemoryError
from workers.sequence import Row, Sequence

BLOCK, BLOCKS, MAX_LEN = 16, 48, 256
DRAW = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.5}

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload([__name__, "vllm.engine.arg_utils", "vllm.v1.worker.cpu_worker"])


def check(model_dir, options=None, **settings):
    defaults = {
        "device": "cpu",
        "tp": 1,
        "vocab_size": 512,
        "max_model_len": MAX_LEN,
        "block_size": BLOCK,
        "kv_blocks": BLOCKS,
        "limits": Limits(max_step_tokens=256, max_step_sequences=4),
        "backend_options": json.dumps(options) if options else "",
    }
    findings = Findings(spec=Spec(model_dir=str(model_dir), **defaults | settings))
    VllmBackend.check(findings)
    return findings


def start(model_dir, rank=0, **settings):
    findings = check(model_dir, **settings)
    assert not findings.problems
    tp = findings.spec.tp
    backend = VllmBackend(findings.spec, Placement(rank, tp, rank, tp, rank))
    backend.kv = backend.allocate(backend.load().device_blocks)
    return backend


def in_forks(function, *argument_lists):
    """Runs the calls side by side, each in a process of its own."""
    with ExitStack() as stack:
        pools = [stack.enter_context(forks.Pool(1)) for _ in argument_lists]
        calls = [p.apply_async(function, a) for p, a in zip(pools, argument_lists, strict=True)]
        return [call.get(timeout=280) for call in calls]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(512), k=length)


def sequence(id, tokens, blocks, computed=0, prompt_length=None, **options):
    length = prompt_length or len(tokens)
    return Sequence(id, list(tokens), length, computed, list(blocks), Sampling(**options), MAX_LEN)


def step(backend, rows):
    owners = [row.sequence for row in rows if row.samples]
    sampled = backend.forward(rows)
    for row in rows:
        row.sequence.computed += row.count
    for owner, token in zip(owners, sampled.token_ids, strict=True):
        owner.token_ids.append(token)
    return sampled


def generate(backend, sequences, count, chunk=MAX_LEN):
    ends = {s: len(s.token_ids) + count for s in sequences}
    while running := [s for s in sequences if len(s.token_ids) < ends[s]]:
        step(backend, [Row(s, min(chunk, len(s.token_ids) - s.computed)) for s in running])


def assert_greedy(reference, *sequences):
    for s in sequences:
        reference.assert_greedy(s.token_ids[: s.prompt_length], s.token_ids[s.prompt_length :])


def drawn(reference, tokens, count, **options):
    """What stepring's sampler draws from transformers' logits."""
    owner = sequence(0, tokens, [], **options)
    for _ in range(count):
        logits = reference.logits(owner.token_ids)[-1:]
        owner.token_ids += sampling.sample(logits, [owner]).token_ids
    return owner.token_ids


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def shared_backend(model):
    return start(model)


@pytest.fixture
def backend(shared_backend):
    yield shared_backend
    shared_backend.release(list(range(100)))


def test_the_layout_is_reported(backend):
    kv, layout = backend.kv, backend.kv.layout
    assert (kv.block_size, kv.device_blocks) == (BLOCK, BLOCKS)
    assert (layout.layers, layout.kv_heads, layout.head_dim, layout.dtype) == (2, 2, 32, "float32")
    assert layout.block_bytes == 2 * 2 * BLOCK * 2 * 32 * 4
    assert not layout.axes, "the cpu's kernels pack keys in an order of their own"
    assert backend.read_blocks([0, BLOCKS - 1]).shape == (2, layout.block_bytes)


@pytest.mark.parametrize("chunk", [MAX_LEN, 7, 1])
def test_a_ragged_batch_on_scattered_blocks(backend, reference, chunk):
    ids = random.Random(chunk).sample(range(BLOCKS), BLOCKS)
    batch = [sequence(i, prompt(n, i), ids[i::4]) for i, n in enumerate([1, 16, 33, 70])]
    generate(backend, batch, 20, chunk)
    assert_greedy(reference, *batch)


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_rows_pauses_and_reused_ids(backend, reference, seed):
    """More sequences are live than fit in a step, and tables grow a block at a time."""
    choose, free, live, ended = random.Random(seed), list(range(BLOCKS)), {}, []
    for _ in range(150):
        rows = []
        for id in choose.sample(range(8), choose.randint(1, 4)):
            if id not in live:
                live[id] = sequence(id, prompt(choose.randint(1, 40), choose.random()), [])
            owner = live[id]
            rows.append(Row(owner, choose.randint(1, len(owner.token_ids) - owner.computed)))
            while len(owner.block_ids) * BLOCK < owner.computed + rows[-1].count:
                owner.block_ids.append(free.pop(choose.randrange(len(free))))
        step(backend, rows)
        if choose.random() < 0.1:
            backend.forward_dummy()
        for owner in [s for s in live.values() if len(s.token_ids) == s.prompt_length + 8]:
            ended.append(live.pop(owner.id))
            free += owner.block_ids
            backend.release([owner.id, 99])
    assert len(ended) > 8
    assert_greedy(reference, *ended)


def test_a_pass_writes_only_its_own_blocks_and_a_dummy_none(backend):
    everything = list(range(BLOCKS))
    before = backend.read_blocks(everything)
    generate(backend, [sequence(0, prompt(40, 91), [BLOCKS - 1, 0, 5])], 1)
    after = backend.read_blocks(everything)
    assert (before != after).any(dim=1).nonzero().flatten().tolist() == [0, 5, BLOCKS - 1]
    backend.forward_dummy()
    assert torch.equal(backend.read_blocks(everything), after)


def test_a_shared_prefix_is_not_computed_again(backend, reference):
    first = sequence(0, prompt(40), [3, 1, 4, 5])
    generate(backend, [first], 1)
    second = sequence(1, first.token_ids[:32] + prompt(5, 1), [3, 1, 9, 2], computed=32)
    generate(backend, [first, second], 12)
    assert_greedy(reference, first, second)


def test_blocks_moved_through_the_host_carry_a_sequence_on(backend, reference):
    old = sequence(0, prompt(40, 2), [0, 7, 2])
    generate(backend, [old], 4)
    saved = backend.read_blocks(old.block_ids)
    backend.release([0])
    backend.write_blocks(list(range(BLOCKS)), saved.new_zeros(BLOCKS, saved.shape[1]))
    backend.write_blocks([11, 0, 30], saved)
    new = sequence(0, old.token_ids, [11, 0, 30, 7], old.computed, old.prompt_length)
    generate(backend, [new], 12)
    assert_greedy(reference, new)


def test_a_sequence_reaches_the_limit_with_a_table_that_is_too_long(backend, reference):
    owner = sequence(0, prompt(MAX_LEN - 6), range(BLOCKS))
    generate(backend, [owner], 6)
    assert_greedy(reference, owner)


def test_draws_depend_on_neither_the_batch_nor_a_recompute(backend, reference):
    expected = drawn(reference, prompt(20), 24, **DRAW)
    assert expected[20:] != reference.greedy(prompt(20), 24)
    first = sequence(1, prompt(20), [0, 1, 2], **DRAW)
    generate(backend, [sequence(0, prompt(50, 1), range(8, 12)), first], 10, chunk=9)
    backend.release([1])
    resumed = sequence(1, first.token_ids, [5, 4, 3], prompt_length=20, **DRAW)
    generate(backend, [resumed], 14, chunk=13)
    assert resumed.token_ids == expected


def test_logprobs_go_to_those_that_asked(backend, reference):
    batch = [sequence(i, prompt(9, i), [i], logprobs=n) for i, n in enumerate([2, None, 3])]
    sampled = step(backend, [Row(batch[0], 4), Row(batch[1], 9), Row(batch[2], 9)])
    assert list(sampled.logprobs) == [2]
    entry, best = sampled.logprobs[2], reference.logits(prompt(9, 2))[-1].log_softmax(0).topk(3)
    assert list(entry.top_token_ids) == best.indices.tolist()
    assert list(entry.top_logprobs) == pytest.approx(best.values.tolist(), abs=1e-3)
    assert (entry.rank, entry.logprob) == (1, entry.top_logprobs[0])


def test_sequences_go_on_after_a_pass_that_failed(backend, reference, monkeypatch):
    batch = [sequence(i, prompt(10, i), [i]) for i in range(2)]
    generate(backend, batch[:1], 2)
    with pytest.raises(IndexError):
        backend.forward([Row(batch[1], 10), Row(sequence(2, prompt(17), [9]), 17)])
    with monkeypatch.context() as patch:
        patch.setattr("workers.backends.vllm.sampler.sample", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generate(backend, batch, 1)
    generate(backend, batch, 4)
    assert_greedy(reference, *batch)


def run_rank(model_dir, rank, settings):
    """Returns the KV info, a greedy and a drawn sequence's tokens, and shared memory in use."""
    backend = start(model_dir, rank, **settings)
    batch = [sequence(0, prompt(45), [4, 0, 2, 6]), sequence(1, prompt(20), [1, 5, 3], **DRAW)]
    generate(backend, batch, 12, chunk=32)
    backend.forward_dummy()
    maps = Path("/proc/self/maps").read_text().splitlines()
    named = [line for line in maps if re.search(r"/dev/shm/(?!sem\.)\S+$", line)]  # sem: the pool's
    return backend.kv, batch[0].token_ids[45:], batch[1].token_ids, named


def test_two_ranks_share_the_heads_and_agree(model, reference, tmp_path):
    settings = {"tp": 2, "rendezvous": f"file://{tmp_path}/rendezvous"}
    first, second = in_forks(run_rank, (model, 0, settings), (model, 1, settings))
    assert first == second
    kv, greedy, draws, shared_memory = first
    assert kv.layout.kv_heads == 1
    reference.assert_greedy(prompt(45), greedy)
    assert draws == drawn(reference, prompt(20), 12, **DRAW)
    assert not shared_memory


def test_smollm2_with_the_defaults():
    settings = {"vocab_size": 49152, "block_size": 0, "kv_blocks": 0, "memory_fraction": 0.1}
    [(kv, greedy, _, _)] = in_forks(run_rank, (smollm2(), 0, settings))
    assert kv.block_size == 128
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < kv.device_blocks * kv.layout.block_bytes < 0.1 * total
    Reference(smollm2()).assert_greedy(prompt(45), greedy)


def test_sliding_and_full_layers_share_one_table(tmp_path):
    config = transformers.Gemma3TextConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=16,
        layer_types=["sliding_attention", "full_attention"],
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    gemma = transformers.Gemma3ForCausalLM(config)
    # With tied embeddings, a norm of one sign would make every token predict itself.
    gemma.model.norm.weight.data.normal_(-1, 1)
    gemma.save_pretrained(tmp_path)
    # Fewer blocks than the longest sequence needs, which vLLM's own engine would refuse.
    [(kv, greedy, _, _)] = in_forks(run_rank, (tmp_path, 0, {"kv_blocks": 7, "block_size": 4}))
    assert (kv.block_size, kv.device_blocks) == (16, 7)
    assert len(set(greedy)) > 3
    Reference(tmp_path).assert_greedy(prompt(45), greedy)


def test_options_reach_vllm(model, tmp_path):
    options = {"hf_overrides": {"rms_norm_eps": 0.5}}
    [(_, greedy, _, _)] = in_forks(run_rank, (model, 0, {"options": options}))
    Reference(tiny_checkpoint(tmp_path, "llama", rms_norm_eps=0.5)).assert_greedy(
        prompt(45), greedy
    )
    assert greedy != Reference(model).greedy(prompt(45), 12)


def test_too_many_blocks_say_how_many_fit(model):
    with pytest.raises(OutOfMemoryError, match=r"^\d+ KV blocks .* fit .* lower --kv-blocks"):
        in_forks(run_rank, (model, 0, {"kv_blocks": 2**31}))


def test_weights_that_do_not_fit_are_refused_before_loading(model, monkeypatch):
    monkeypatch.setattr("workers.memory.available_host_bytes", lambda: 1 << 20)
    with pytest.raises(OutOfMemoryError, match=r"the weights need 1\.\d MiB as float32"):
        start(model)


def test_weight_files_that_are_damaged_or_missing_are_named(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(ConfigError, match=r"model\.safetensors cannot be read"):
        start(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="Cannot find any model weights"):
        in_forks(run_rank, (folder, 0, {}))
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "2-of-2.safetensors"}}))
    with pytest.raises(ConfigError, match=r"2-of-2\.safetensors is missing"):
        start(folder)
    index.write_text("{")
    with pytest.raises(ConfigError, match=r"index\.json is damaged"):
        start(folder)


def test_a_model_with_state_is_refused_by_name(tmp_path):
    transformers.MambaConfig(architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="cannot serve MambaForCausalLM: it keeps Mamba"):
        start(tmp_path)


def test_a_value_that_vllm_refuses_is_one_line(model):
    with pytest.raises(ConfigError, match=r"^vLLM cannot load the model.*no-such-method.*\Z"):
        start(model, options={"quantization": "no-such-method"})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"enforce_eagre": True}, "no option 'enforce_eagre'; the nearest is 'enforce_eager'"),
        ({"max_model_len": 9}, "'max_model_len': use --max-model-len"),
        ({"speculative_config": {}}, "'speculative_config': stepring cannot drive speculative"),
        ({"pipeline_parallel_size": 2}, "'pipeline_parallel_size'"),
        ({"async_scheduling": True}, "'async_scheduling'"),
        ({"kv_transfer_config": {}}, "'kv_transfer_config'"),
        ({"additional_config": []}, "must be a JSON object"),
        ({"additional_config": {"enable_reduce_sample": True}}, ".enable_reduce_sample'"),
    ],
)
def test_check_names_an_option_that_it_refuses(model, options, expected):
    [problem] = check(model, options).problems
    assert expected in problem


def test_no_option_is_silently_overridden(model):
    defaults = {"enforce_eager", "use_tqdm_on_load"}
    for name in engine_args(check(model).spec).keys() - defaults:
        assert f"cannot set {name!r}" in check(model, {name: 1}).problems[0]
    allowed = dict.fromkeys([*defaults, "quantization", "compilation_config", "kv_cache_dtype"])
    assert not check(model, allowed | {"additional_config": {"enable_kv_nz": True}}).problems


@pytest.mark.parametrize(
    ("version", "device", "expected"),
    [
        ("0.24.0+cpu", "cpu", "vLLM 0.24.0+cpu is untested"),
        ("0.230.0+cpu", "cpu", "is untested"),
        ("0.23.0", "cpu", "not built for cpu"),
        ("0.23.0+cpu", "cuda", "not built for cuda"),
        ("0.23.0+empty", "cuda", "not built for cuda"),
    ],
)
def test_check_names_a_vllm_that_does_not_fit(model, monkeypatch, version, device, expected):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    [problem] = check(model, device=device).problems
    assert expected in problem


def test_check_knows_the_dtype_the_block_size_and_the_split(model):
    findings = check(model, block_size=20)
    assert findings.spec.dtype == "float32"
    assert "blocks of 32 tokens, not the 20" in findings.notes[0]
    assert "blocks of 128 tokens" in check(model, device="npu").notes[0]
    assert not check(model, tp=4).problems
    assert "4 attention heads" in check(model, tp=3).problems[0]


def test_check_does_not_import_vllm(model):
    code = f"""
import sys
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.vllm import VllmBackend
findings = Findings(spec=Spec(model_dir={str(model)!r}, device="cpu", tp=1))
VllmBackend.check(findings)
assert findings.spec.dtype and not findings.problems and "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def cache_over(layers, tensors=None):
    """A Cache whose layers hold the given tensors, as an accelerator's worker would make them."""
    modules = {
        name: SimpleNamespace(kv_cache=tensor, get_attn_backend=lambda: TritonAttentionBackend)
        for name, tensor in zip(layers, tensors or [], strict=False)
    }
    config = SimpleNamespace(
        model_config=SimpleNamespace(architecture="Model"),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=True),
        cache_config=SimpleNamespace(cache_dtype="auto"),
        compilation_config=SimpleNamespace(static_forward_context=modules),
    )
    return Cache(config, layers)


@pytest.mark.parametrize("kernel_block", [32, 16])
@pytest.mark.parametrize("layout", ["npu", "cuda NHD", "cuda HND"])
def test_every_accelerator_layout_reads_as_the_same_bytes(layout, kernel_block):
    sizes = {"block_size": 32, "num_kv_heads": 3, "head_size": 8, "dtype": torch.bfloat16}
    values = torch.randn(2, 2, 5 * 32, 3, 8).bfloat16()  # layer, kv, slot, head, dim
    tensors = []
    for layer in values.unflatten(2, (-1, kernel_block)):
        if layout == "npu":
            tensors.append((layer[0].clone(), layer[1].clone()))
        elif layout == "cuda NHD":
            tensors.append(layer.transpose(0, 1).contiguous())
        else:
            tensors.append(layer.permute(1, 0, 3, 2, 4).contiguous().transpose(2, 3))
    cache = cache_over({name: specs.FullAttentionSpec(**sizes) for name in "ab"}, tensors)
    blocks = cache.blocks(4)
    assert blocks.axes(3, 8) == ["kv", "token", "head", "dim"]
    assert blocks.block_bytes == cache.describe().layout.block_bytes

    # Without vLLM's block 0, and as (block, layer, kv, token, head, dim).
    expected = values.unflatten(2, (5, 32)).movedim(2, 0)[1:].flatten(1).view(torch.uint8)
    assert torch.equal(blocks.read([3, 0]), expected[[3, 0]])
    blocks.write([0, 2], expected[[1, 3]])
    assert torch.equal(blocks.read([0, 1, 2, 3]), expected[[1, 1, 3, 3]])


def test_kv_that_needs_more_than_one_table_is_refused():
    sizes = {"num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
    full = specs.FullAttentionSpec(block_size=16, **sizes)
    with pytest.raises(ConfigError, match="cannot serve Model: b needs a CrossAttentionSpec"):
        cache_over({"a": full, "b": specs.CrossAttentionSpec(block_size=16, **sizes)})
    with pytest.raises(ConfigError, match="cannot be unified"):
        cache_over({"a": full, "b": specs.FullAttentionSpec(block_size=32, **sizes)})
