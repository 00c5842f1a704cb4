"""ModelSlim's checkpoints under vllm-ascend's own methods, whose weights the double marks as NZ."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.daemon import as_flags, cli, run_daemon
from tests.executor.model.support import edit_json
from tests.integration import deepseek
from tests.integration.quantized_support import (
    SIZES,
    assert_as_vllm,
    generate_through_a_kill,
    through_the_plugin_and_a_kill,
)
from tests.quantized import CONFIGS, DESCRIPTION, SHARDS, modelslim
from tests.workers.kept.support import changed, retrain

pytestmark = pytest.mark.usefixtures("double")
NPU = {"backend": "vllm", "device": "npu", "backend_options": {"enforce_eager": True}, **SIZES}


def with_a_norms_bias(folder):
    """As ModelSlim's smoothing of outliers leaves it. The first norm needs a flag to use it."""
    name, tensors = "model.layers.0.input_layernorm.bias", load_file(folder / SHARDS[0])
    save_file(tensors | {name: torch.linspace(-1, 1, 128).half()}, folder / SHARDS[0])
    types = json.loads((folder / DESCRIPTION).read_text())
    (folder / DESCRIPTION).write_text(json.dumps(types | {name: "FLOAT"}))
    return folder


def test_static_scales_are_updated_and_kept_under_the_plugin(tmp_path):
    plain = tiny_checkpoint(tmp_path / "plain", "qwen2")
    retrained = changed(plain, tmp_path / "retrained", retrain)
    old, new = (
        with_a_norms_bias(modelslim(source, tmp_path / name, "float16", static="proj"))
        for source, name in ((plain, "old"), (retrained, "new"))
    )
    with run_daemon(old, weights_dir=tmp_path, **NPU) as daemon:
        daemon.client.update_weights(str(new))
        outputs = through_the_plugin_and_a_kill(daemon, new)
        assert not daemon.client.status().workers[0].not_kept
    assert_as_vllm(new, outputs, device="npu")


def test_deepseeks_static_attention_and_dynamic_experts_are_split_and_kept(tmp_path):
    model = modelslim(deepseek.checkpoint(tmp_path / "plain"), tmp_path / "model", "bfloat16")
    with run_daemon(shutil.copytree(model, tmp_path / "served"), tp=2, ep=2, **NPU) as daemon:
        shutil.rmtree(tmp_path / "served")
        outputs = generate_through_a_kill(daemon)
    assert_as_vllm(model, outputs, device="npu")


def test_a_scale_that_no_layer_has_is_named(tiny_llama, tmp_path):
    model = modelslim(tiny_llama, tmp_path / "model", "bfloat16")
    for shard in SHARDS:
        tensors, gone = load_file(model / shard), ("o_proj.deq_scale", "o_proj.input_offset")
        save_file({k: v.clone() for k, v in tensors.items() if not k.endswith(gone)}, model / shard)
    with run_daemon(model, wait=False, **NPU) as daemon:
        assert daemon.process.wait(240) == 78
        assert all(f"model.layers.1.self_attn.{name}" in daemon.errors[0] for name in gone)


def test_check_needs_only_the_description(tmp_path):
    def findings(**types):
        edit_json(model / DESCRIPTION, **types)
        report = json.loads(cli("check", "--json", "--model", model, *as_flags(layout)).stdout)
        assert not [note for note in report["notes"] if "only a load can tell" in note]
        return " ".join(report["problems"])

    layout, name = NPU | {"tp": 2, "ep": 2}, "model.layers.1.self_attn.o_proj"
    model = modelslim(deepseek.checkpoint(tmp_path / "plain"), tmp_path / "model", "bfloat16")
    for shard in SHARDS:
        (model / shard).unlink()
    assert findings() == ""
    assert re.search(f"cannot run {name} .*W8A8S", findings(**{f"{name}.weight": "W8A8S"}))
    edit_json(model / "config.json", quantization_config=CONFIGS["gptq"])
    assert "vLLM on npu cannot run a model that" in findings()
