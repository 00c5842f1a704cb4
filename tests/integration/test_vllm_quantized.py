"""Quantized checkpoints on the cpu: behind a daemon, and then their layers in this process."""

import os

import pytest
import torch
from safetensors.torch import load_file

from stepring._shared.kept_names import NOT_KEPT
from tests.daemon import run_daemon
from tests.integration import wna16_double
from tests.integration.quantized_support import (
    SIZES,
    assert_as_vllm,
    generate_through_a_kill,
    through_the_plugin_and_a_kill,
)
from tests.integration.test_vllm_kept import assert_same, contents, worker  # noqa: F401
from tests.integration.test_vllm_weights import LAYER, configured, missing_without  # noqa: F401
from tests.quantized import CONFIGS, GROUP, dequantized, quantize
from tests.workers.kept.support import changed, retrain
from workers.store import Store

VLLM = {"backend": "vllm", "device": "cpu", **SIZES}
DTYPES = dict.fromkeys(CONFIGS, "bfloat16") | dict.fromkeys(
    ["w8a8", "w8a8-static", "w4a8"], "float32"
)


@pytest.fixture(scope="module", autouse=True)
def _with_the_double():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "ZYGOTE_PRELOAD", ",".join([os.getenv("ZYGOTE_PRELOAD", ""), wna16_double.__name__])
        )
        yield


@pytest.mark.parametrize(
    ("scheme", "settings"), [("w8a8-static", {"tp": 2}), ("gptq", {"tp": 2, "overlap": True})]
)
def test_split_layers_give_vllms_tokens_through_a_kill(tiny_llama, tmp_path, scheme, settings):
    model = quantize(tiny_llama, tmp_path / "model", scheme)
    with run_daemon(model, **VLLM, **settings) as daemon:
        assert daemon.client.info().model.dtype == DTYPES[scheme]
        outputs = generate_through_a_kill(daemon)
        assert ("oneDNN" in daemon.client.status().workers[1].not_kept) == ("w8" in scheme)
    assert_as_vllm(model, outputs, dtype=DTYPES[scheme])


def test_the_plugin_gives_vllms_tokens_through_a_kill(tiny_llama, tmp_path):
    model = quantize(tiny_llama, tmp_path / "model", "w8a8")
    with run_daemon(model, overlap=True, **VLLM) as daemon:
        outputs = through_the_plugin_and_a_kill(daemon, model)
    assert_as_vllm(model, outputs, dtype="float32")


def product(model, dtype):
    inputs = torch.linspace(-3, 3, 128, dtype=getattr(torch, dtype))
    return model.model.layers[1].mlp.gate_up_proj(inputs[None])[0][0].float()


def assert_computes(model, dtype, plain):
    tensors = load_file(plain / "model.safetensors")
    matrix = torch.cat([tensors[f"{LAYER}.mlp.{each}_proj.weight"] for each in ("gate", "up")])
    expected = matrix @ torch.linspace(-3, 3, 128)
    # Without VNNI, int8 sums are clipped. Other weights would be off by more than the norm.
    assert (product(model, dtype) - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("scheme", CONFIGS)
def test_layers_are_found_again_and_updated(worker, tiny_llama, tmp_path, scheme):  # noqa: F811
    dtype, store, rounding = DTYPES[scheme], Store(), (8,) if "w8" in scheme else (4, GROUP)
    sources = tiny_llama, changed(tiny_llama, tmp_path / "retrained", retrain)
    old, new = (quantize(it, tmp_path / f"{scheme}-{it.name}", scheme) for it in sources)
    plain = [dequantized(it, tmp_path / f"plain-{it.name}", *rounding) for it in sources]
    with worker(old, store, dtype=dtype) as (_, model):
        original = contents(model)
    is_kept = store.read(NOT_KEPT) is None
    assert is_kept == ("w8" not in scheme)
    with worker(new if is_kept else old, store, dtype=dtype) as (kept, model):
        if is_kept:
            assert_same(model, original)
        assert_computes(model, dtype, plain[0])
        for version, settled, expected in (1, 0, plain[0]), (2, 2, plain[1]):
            kept.update(new, version)
            assert_computes(model, dtype, plain[1])
            kept.settle(settled)
            assert_computes(model, dtype, expected)


def test_a_model_that_is_quantized_as_it_loads(worker, tiny_llama, tmp_path, monkeypatch):  # noqa: F811
    def scaled_fp8_quant(tensor, scale=None, **_):
        """Stands for a GPU, since vLLM has only the name of this kernel for a cpu."""
        scale = tensor.abs().max().float().view(1) / 448 if scale is None else scale
        return (tensor / scale).to(torch.float8_e4m3fn), scale

    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", scaled_fp8_quant)
    new, store = changed(tiny_llama, tmp_path / "new", retrain), Store()
    options = {"dtype": "bfloat16", "quantization": "fp8"}
    with worker(new, **options) as (_, model):
        updated = contents(model)
    with worker(tiny_llama, store, **options) as (_, model):
        original = contents(model)
    assert original[f"{LAYER}.mlp.down_proj.weight"].dtype == torch.float8_e4m3fn
    with worker(new, store, **options) as (kept, model):
        assert_same(model, original)
        kept.update(new, 1)
        assert_same(model, updated)


@pytest.mark.parametrize("scheme", CONFIGS)
def test_each_tensor_of_a_layer_is_missed(configured, tiny_llama, tmp_path, scheme):  # noqa: F811
    folder = quantize(tiny_llama, tmp_path / "model", scheme)
    tensors = load_file(folder / "model.safetensors")
    with configured(folder, dtype=DTYPES[scheme]) as config:
        assert missing_without(config, tensors) == []
        for name in tensors:
            is_own = name.endswith(("weight", "weight_scale", "packed", "zeros", "scales"))
            if f"{LAYER}.mlp.down" in name or (is_own and f"{LAYER}.self_attn.k_proj" in name):
                assert missing_without(config, tensors, name) == [name]
        scales = [name for name in tensors if name.endswith("input_scale")]
        assert set(missing_without(config, tensors, *scales)) >= {n for n in scales if "down" in n}
