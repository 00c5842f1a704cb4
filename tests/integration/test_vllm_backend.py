"""The vllm backend on real vLLM for the CPU, called in process.

These tests reach what the conformance suite cannot see through a daemon. A process can load only
one backend, so they share it, and any other start must fail before vLLM joins its groups.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import transformers
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

from stepring.v1.executor_pb2 import Limits, NewSequence, RunRequest, Sampling, Step
from stepring.v1.worker_pb2 import Findings, Spec
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill
from tests.integration.vllm_support import ALONE, prompt
from tests.reference import Reference
from tests.resolved import model_fields
from workers.backends.vllm import VllmBackend, sizing
from workers.backends.vllm.blocks import KvBlocks
from workers.backends.vllm.cache import KvCacheLayout
from workers.backends.vllm.options import engine_args
from workers.backends.vllm.tails import TailClearer
from workers.engine.runner import Runner
from workers.engine.swap import BlockMover
from workers.errors import ConfigError, OutOfMemoryError
from workers.placement import Placement
from workers.sequence import Row, Sequence

BLOCK, BLOCKS, MAX_LEN = 16, 48, 256


def check(model_dir, options=None, **settings):
    defaults = {
        "device": "cpu",
        **ALONE,
        "vocab_size": 512,
        "max_model_len": MAX_LEN,
        "block_size": BLOCK,
        "kv_blocks": BLOCKS,
        "limits": Limits(max_step_tokens=256, max_step_sequences=4, max_live_sequences=8),
        "backend_options": json.dumps(options) if options else "",
    }
    findings = Findings(spec=Spec(**model_fields(model_dir) | defaults | settings))
    VllmBackend.check(findings)
    return findings


def start(model_dir, **settings):
    findings = check(model_dir, **settings)
    assert not findings.problems
    backend = VllmBackend(findings.spec, Placement(0, 1, 0, 1, 0))
    backend.kv = backend.allocate(backend.load().device_blocks)
    return backend


def sequence(id, tokens, blocks):
    return Sequence(id, list(tokens), len(tokens), 0, list(blocks), Sampling(), MAX_LEN)


def step(backend, rows):
    owners = [row.sequence for row in rows if row.samples]
    sampled = backend.run(rows)
    for row in rows:
        row.sequence.computed += row.count
    for owner, token in zip(owners, sampled.token_ids, strict=True):
        owner.token_ids.append(token)
    return sampled


def generate(backend, sequences, count):
    ends = {s: len(s.token_ids) + count for s in sequences}
    while running := [s for s in sequences if len(s.token_ids) < ends[s]]:
        step(backend, [Row(s, len(s.token_ids) - s.computed) for s in running])


def assert_greedy(reference, *sequences):
    for s in sequences:
        reference.assert_greedy(s.token_ids[: s.prompt_length], s.token_ids[s.prompt_length :])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def shared_backend(model, tmp_path_factory):
    """With vLLM's async scheduling, as on an accelerator."""
    rendezvous = f"file://{tmp_path_factory.mktemp('mesh')}/rendezvous"
    return start(model, rendezvous=rendezvous, overlap=True)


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


def test_a_row_past_its_stop_token_runs_and_writes_nothing(backend, reference):
    assert backend._worker.wrapper.model_runner.use_async_scheduling
    runner, prompts = (
        Runner(backend, BlockMover(backend, backend.kv), backend.kv),
        prompt(3 * BLOCK),
    )
    tokens = [prompts[BLOCK * id : BLOCK * (id + 1)] for id in range(3)]
    added = [NewSequence(id=id, token_ids=tokens[id], block_ids=[id]) for id in range(3)]
    added[1].sampling.stop_token_ids.extend(reference.greedy(tokens[1], 1))
    added[2].sampling.stop_token_ids.append(reference.greedy(tokens[2], 1)[0] ^ 1)
    decode = Step(sequence_ids=[2, 1, 0], new_block_counts=[1] * 3, new_block_ids=[12, 11, 10])
    before = backend.read_blocks([10, 11, 12])

    first = runner.start(RunRequest(step=prefill(*added))).result
    assert not first.token_ids
    second = runner.run(RunRequest(step=decode)).result
    assert backend._worker.wrapper.model_runner.input_batch.num_reqs == 3
    assert (second.skipped_ids, second.token_counts) == ([1], [1, 0, 1])
    assert (before != backend.read_blocks([10, 11, 12])).any(dim=1).tolist() == [True, False, True]
    reference.assert_greedy(tokens[0], [first.token_ids[0], second.token_ids[1]])
    reference.assert_greedy(tokens[2], [first.token_ids[2], second.token_ids[0]])


@pytest.mark.parametrize("length", [1, 7, BLOCK - 1])
def test_a_packed_block_is_cleared_past_its_tokens(backend, length):
    backend.write_blocks([4], torch.zeros(1, backend.kv.layout.block_bytes, dtype=torch.uint8))
    generate(backend, [sequence(0, prompt(BLOCK, 1), [3])], 1)
    for id, block in (1, 4), (2, 3):  # or the scrubber would zero the last pass's block
        generate(backend, [sequence(id, prompt(length, 2), [block])], 1)
    reused, fresh = backend.read_blocks([3, 4])
    assert not torch.equal(reused, fresh)
    assert backend.clear_tail(reused, length)
    assert torch.equal(reused, fresh)


@pytest.mark.parametrize("is_token_major", [True, False])
def test_other_opaque_blocks_are_cleared_only_if_their_shape_tells_the_truth(is_token_major):
    """As under MLA, in blocks that the kernel cuts in two."""
    cache = torch.zeros(4, BLOCK // 2, 24, dtype=torch.bfloat16)
    group = SimpleNamespace(get_metadata_builder=object)
    configs = {"model_config": cache, "cache_config": SimpleNamespace(cache_dtype="auto")}
    runner, blocks = SimpleNamespace(attn_groups=[[group]], **configs), KvBlocks([[cache]], 1)
    tails = TailClearer(runner, blocks, BLOCK)
    first_slot = cache[2, 0] if is_token_major else cache[2, :, :3]
    tails.try_out(0, lambda: first_slot.fill_(5))
    assert (tails.works, bool(cache.any())) == (is_token_major, False)

    cache.fill_(5)
    tails.clear(block := blocks.read([0])[0], 9)
    assert block.view(BLOCK, -1).any(dim=1).tolist() == [True] * 9 + [False] * 7


def test_a_sequence_reaches_the_limit_with_a_table_that_is_too_long(backend, reference):
    owner = sequence(0, prompt(MAX_LEN - 6), range(BLOCKS))
    generate(backend, [owner], 6)
    assert_greedy(reference, owner)


def test_sequences_go_on_after_a_pass_that_failed(backend, reference, monkeypatch):
    batch = [sequence(i, prompt(10, i), [i]) for i in range(2)]
    generate(backend, batch[:1], 2)
    with pytest.raises(IndexError):
        backend.run([Row(batch[1], 10), Row(sequence(2, prompt(17), [9]), 17)])
    with monkeypatch.context() as patch:
        patch.setattr("workers.sampling.Sampler.draw", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            generate(backend, batch, 1)
    generate(backend, batch, 4)
    assert_greedy(reference, *batch)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 9), ({"kv_blocks": 9}, 9), ({"kv_blocks": 3}, 3), ({"kv_bytes": (5 << 20) + 7}, 5)],
)
def test_the_block_count_is_what_was_asked_or_all_but_vllms_own(settings, expected):
    assert sizing.device_blocks(Spec(**settings), room=10 << 20, block_bytes=1 << 20) == expected


@pytest.mark.parametrize(
    ("settings", "room", "error", "expected"),
    [
        ({"kv_blocks": 10}, 10, OutOfMemoryError, r"^9 KV .* 10 \(10.0 MiB\) .* lower --kv-blocks"),
        ({"kv_bytes": 1 << 30}, 10, OutOfMemoryError, r"9.0 MiB.*1.00 GiB.* lower --kv-gib"),
        ({}, -1, OutOfMemoryError, r"^0 KV blocks .* lower --max-step-tokens"),
        ({"kv_bytes": 1000}, 10, ConfigError, "1000 bytes, and one KV block takes 1048576"),
    ],
)
def test_kv_that_does_not_fit_is_refused_with_the_numbers(settings, room, error, expected):
    with pytest.raises(error, match=expected):
        sizing.device_blocks(Spec(**settings), room << 20, block_bytes=1 << 20)


def test_weights_that_do_not_fit_are_refused_before_loading(model, monkeypatch):
    monkeypatch.setattr("workers.platform.memory.available_host_bytes", lambda: 1 << 20)
    with pytest.raises(OutOfMemoryError, match=r"the weights need 1\.\d MiB as float32"):
        start(model)


def test_weight_files_that_are_damaged_or_missing_are_named(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(ConfigError, match=r"model\.safetensors cannot be read"):
        start(folder)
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
        ({"speculative_config": {}}, "'speculative_config': use --speculate"),
        ({"pipeline_parallel_size": 2}, "'pipeline_parallel_size'"),
        ({"enable_expert_parallel": True}, "'enable_expert_parallel': use --ep"),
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
    defaults = {"enforce_eager", "use_tqdm_on_load", "lora_target_modules"}
    for name in engine_args(check(model, max_loras=1).spec).keys() - defaults:
        assert f"cannot set {name!r}" in check(model, {name: 1}).problems[0]
    allowed = dict.fromkeys([*defaults, "quantization", "compilation_config", "kv_cache_dtype"])
    assert not check(model, allowed | {"additional_config": {"enable_cpu_binding": True}}).problems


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
    assert "among 3 ranks. Use a --tp of 1, 2, 4," in check(model, tp=3).problems[0]


@pytest.mark.parametrize(
    ("device", "settings", "expected"),
    [
        ("cuda", {"cp": 2}, "cannot run --cp 2"),
        ("cuda", {"tp": 2, "sp": 2}, "cannot run --sp 2"),
        ("cuda", {"dp": 2, "tp": 2, "ep": 2, "etp": 2}, "Use --ep 4 --etp 1, --ep 1 --etp 4"),
        ("cuda", {"dp": 5, "etp": 5}, "width of 96 evenly for --etp 5"),
        ("cuda", {"dp": 2, "tp": 2, "ep": 4}, None),
        ("npu", {"dp": 2, "tp": 2, "ep": 4}, "cannot deal 6 experts evenly for --ep 4"),
        ("npu", {"dp": 3, "ep": 3}, None),
        ("npu", {"dtype": "float32"}, "takes no float32"),
        ("cpu", {"tp": 2, "ep": 2}, "Use --ep 1 --etp 2"),
        ("cpu", {"dp": 2, "etp": 2}, "Use --dp 1 --tp 2 --etp 2"),
        ("cpu", {"tp": 2, "etp": 2}, None),
    ],
)
def test_check_refuses_a_layout_with_one_that_works(
    tmp_path, monkeypatch, device, settings, expected
):
    config = {"num_attention_heads": 4, "num_experts": 6, "moe_intermediate_size": 96}
    config["num_key_value_heads"] = 4
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_moe"}))
    monkeypatch.setattr(metadata, "version", lambda _: f"0.23.0+{device}")
    problems = check(tmp_path, device=device, **settings).problems
    assert [expected in problem for problem in problems] == ([True] if expected else [])


def test_check_does_not_import_vllm(model):
    code = f"""
import sys
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.vllm import VllmBackend
findings = Findings(spec=Spec(**{model_fields(model)!r}, device="cpu", **{ALONE}))
VllmBackend.check(findings)
assert findings.spec.dtype and not findings.problems and "vllm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def cache_over(layers, tensors=None):
    """Its layers hold the given tensors, as an accelerator's worker would make them."""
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
    return KvCacheLayout(config, layers)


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
