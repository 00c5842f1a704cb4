"""What cannot run is refused with its name, and a remedy."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load, save_file

from stepring.v1.executor_pb2 import Limits
from tests.checkpoints import tiny_checkpoint
from tests.workers.backends.torch.driver import check, edit_config, unloaded
from workers.backends.torch.weights import Weights
from workers.errors import ConfigError, OutOfMemoryError
from workers.platform import memory

GIB = 2**30
TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "llama")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"architectures": None, "model_type": "gemma"}, "gemma"),
        ({"model_type": "granite"}, "granite"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1.0]}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"rope_scaling": {"mrope_section": [4, 6, 6]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "rope_parameters"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer.types"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_act": "relu", "num_key_value_heads": 3}, "hidden_act.*num_key_value_heads"),
    ],
)
def test_model_option(folder, config, named):
    edit_config(folder, **config)
    [problem] = check(folder).problems
    assert re.search(named, problem)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"architectures": ["Qwen2MoeForCausalLM"], "model_type": "qwen2_moe"}, "Qwen2Moe"),
        (
            {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
            "layer_types differ",
        ),
    ],
)
def test_option_of_a_model_with_experts(tmp_path, config, named):
    edit_config(tiny_checkpoint(tmp_path, "qwen3_moe"), **config)
    [problem] = check(tmp_path).problems
    assert named in problem


def test_a_missing_expert(tmp_path):
    path = tiny_checkpoint(tmp_path, "mixtral") / "model.safetensors"
    tensors, name = load(path.read_bytes()), "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    del tensors[name]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=f"{name} is in no weight file"):
        unloaded(tmp_path).load()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tp": 5}, "4 attention heads. Lower --tp"),
        ({"ep": 2}, "0 experts. Lower --ep"),
        ({"backend_options": '{"a": 1}'}, "--backend-options"),
        ({"dtype": "int8"}, "int8"),
    ],
)
def test_setting(folder, settings, named):
    [problem] = check(folder, **settings).problems
    assert named in problem


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xff\xff"])
def test_damaged_config(folder, content):
    (folder / "config.json").write_bytes(content)
    [problem] = check(folder).problems
    assert "config.json" in problem


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_default_dtype(folder, key):
    edit_config(folder, remove=["dtype"])
    edit_config(folder, **{key: "bfloat16"})
    assert check(folder).spec.dtype == "float32"
    assert check(folder, device="npu").spec.dtype == "bfloat16"
    assert check(folder, device="cuda", dtype="float16").spec.dtype == "float16"


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:100], lambda b: b[:-1], lambda b: b"version https://git-lfs" * 9],
    ids=["empty", "cut in the header", "cut in the data", "not safetensors"],
)
def test_damaged_file(folder, damage):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=f"{path} is damaged.*download"):
        unloaded(folder).load()


def test_missing_files(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    with pytest.raises(ConfigError, match=r"neither model\.safetensors"):
        unloaded(folder).load()
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin.*Convert"):
        unloaded(folder).load()
    index = folder / "model.safetensors.index.json"
    index.write_text("{}")
    with pytest.raises(ConfigError, match=r"index\.json has no weight_map"):
        unloaded(folder).load()
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    with pytest.raises(ConfigError, match=r"two\.safetensors is missing"):
        unloaded(folder).load()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: {}, "is in no weight file"),
        (lambda t: {TENSOR: t[1:]}, r"\[191, 128\].*\[192, 128\]"),
        (lambda t: {TENSOR: t.to(torch.int8)}, "I8"),
        (lambda t: {TENSOR: t.where(t != t[5, 5], torch.nan)}, "NaN"),
        (lambda t: {TENSOR: t * 1e9}, "too large.*--dtype"),
    ],
)
def test_bad_tensor(folder, change, named):
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    changed = change(tensors.pop(TENSOR))
    save_file(tensors | changed, path)
    with pytest.raises(ConfigError, match=f"{TENSOR}.*{named}"):
        unloaded(folder, dtype="float16").load()


@pytest.fixture
def host(monkeypatch):
    """Sets how much memory the machine has."""
    return lambda size: monkeypatch.setattr(memory, "available_host_bytes", lambda: size)


def test_blocks_follow_the_memory(folder, host):
    def kv_bytes(**settings):
        info = unloaded(folder, **settings).load()
        return info.device_blocks * info.layout.block_bytes

    host(8 * GIB)
    usual = kv_bytes()
    assert 3.5 * GIB < usual < 4 * GIB
    assert kv_bytes(memory_fraction=0.75) == usual + 2 * GIB
    assert kv_bytes(local_workers=2) == usual - 2 * GIB
    assert kv_bytes(swap_bytes=2 * GIB) == usual - GIB
    assert kv_bytes(limits=Limits(max_step_tokens=8192, max_step_sequences=16)) < usual


def test_too_many_blocks_says_how_many_fit(folder, host):
    host(GIB)
    most = unloaded(folder).load().device_blocks
    assert unloaded(folder, kv_blocks=most).load().device_blocks == most
    with pytest.raises(OutOfMemoryError, match=f"lower --kv-blocks to {most}\\b"):
        unloaded(folder, kv_blocks=most + 1).load()


def test_kv_bytes_fix_the_cache_or_say_how_many_fit(folder, host):
    host(GIB)
    most = unloaded(folder).load()
    assert unloaded(folder, kv_bytes=5 * most.layout.block_bytes + 1).load().device_blocks == 5
    with pytest.raises(ConfigError, match=f"takes {most.layout.block_bytes}. Raise --kv-gib"):
        unloaded(folder, kv_bytes=100).load()
    with pytest.raises(OutOfMemoryError, match=r"for 1\.00 GiB of KV") as caught:
        unloaded(folder, kv_bytes=GIB).load()
    advised = float(re.search(r"lower --kv-gib to ([\d.]+)", str(caught.value))[1])
    blocks = unloaded(folder, kv_bytes=math.ceil(advised * GIB)).load().device_blocks
    assert 0 <= most.device_blocks - blocks <= 1


@pytest.mark.parametrize(
    ("size", "settings", "named"),
    [
        (2**20, {}, "for the weights.*--memory-fraction"),
        (2**24, {}, "for a step.*--max-step-tokens"),
        (GIB, {"swap_bytes": GIB // 2 + 1, "local_workers": 2}, "swap space.*--swap-gib"),
    ],
)
def test_too_little_memory_is_found_before_loading(
    folder, host, monkeypatch, size, settings, named
):
    host(size)
    monkeypatch.setattr(Weights, "read", lambda *_, **__: pytest.fail("a tensor was read"))
    with pytest.raises(OutOfMemoryError, match=named):
        unloaded(folder, **settings).load()


@pytest.mark.parametrize("value", ['"false"', "0", "null"])
def test_enforce_eager_is_true_or_false(tiny_llama, value):
    [problem] = check(tiny_llama, backend_options=f'{{"enforce_eager": {value}}}').problems
    assert f"must be true or false, not {value}" in problem
