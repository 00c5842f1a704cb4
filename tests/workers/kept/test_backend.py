"""The torch backend's weights and KV, from one worker to the next and through an update.

A store outlasts each backend here, as a daemon's outlasts each worker.
"""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from stepring._shared.kept_names import NOT_KEPT
from stepring.v1.executor_pb2 import Limits
from tests.checkpoints import tiny_checkpoint
from tests.queued.gpu import doubled_gpu
from tests.workers.backends.torch import driver
from tests.workers.backends.torch.driver import dense, generate, sequence
from tests.workers.kept.support import changed, retrain, spoil_the_last_layer
from workers.backends.torch.weights import Weights
from workers.errors import ConfigError, WorkerError
from workers.kept.checkpoint import is_finite
from workers.platform.graphs import PASSES_BEFORE_CAPTURE
from workers.store import Store

BLOCKS, PROMPT = 4, list(range(30, 50))
GPU = {"device": "cuda", "dtype": "float16"}
ALL = {"logprobs": 512}


class Killed(BaseException):
    """No handler of the backend's sees it, as none sees SIGKILL."""


def start(folder, store=None, blocks=BLOCKS, **settings):
    limits = Limits(max_step_tokens=64, max_step_sequences=2)
    settings = {"kv_blocks": BLOCKS, "keep_memory": True, "limits": limits} | settings
    backend = driver.unloaded(folder, **settings)
    backend.placement = replace(backend.placement, store=store or Store())
    assert backend.load().device_blocks == BLOCKS
    backend.allocate(blocks)
    return backend


def logprobs(backend, count=2):
    backend.release([0])
    return dense(generate(backend, [sequence(PROMPT, [2, 0], **ALL)], count)[0])


def without_weights(folder, tmp_path):
    return shutil.copytree(
        folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )


def kill_at(monkeypatch, name):
    read = Weights.read

    def read_or_die(self, wanted, *arguments, **options):
        if name in wanted:
            raise Killed
        return read(self, wanted, *arguments, **options)

    monkeypatch.setattr(Weights, "read", read_or_die)


@pytest.fixture(scope="module")
def retrained(tiny_llama, tmp_path_factory):
    return changed(tiny_llama, tmp_path_factory.mktemp("retrained") / "model", retrain)


@pytest.fixture(scope="module")
def expected(tiny_llama, retrained):
    """By the version of the weights."""
    old, new = (logprobs(start(each, keep_memory=False)) for each in (tiny_llama, retrained))
    assert not torch.allclose(old, new, atol=0.1)
    return old, new


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {"dtype": "bfloat16"}),
        ("qwen3_moe", {}, {}),
        ("qwen3_moe", {"tie_word_embeddings": True}, GPU),
    ],
)
def test_a_replacement_goes_on_without_the_files_and_takes_an_update(
    tmp_path, family, config, settings
):
    folder, store = tiny_checkpoint(tmp_path / "model", family, **config), Store()
    new = changed(folder, tmp_path / "new", retrain)
    with doubled_gpu() if settings is GPU else nullcontext():
        first = start(folder, store, **settings)
        whole, running = logprobs(first, 3), sequence(PROMPT, [3, 1], id=1, **ALL)
        generate(first, [running], 1)
        assert not first.kv_found

        second = start(without_weights(folder, tmp_path), store, **settings)
        assert second.kv_found
        assert torch.allclose(dense(generate(second, [running], 2)[1]), whole[1:], atol=1e-2)
        second.update_weights(new, 1)
        assert torch.allclose(logprobs(second), logprobs(start(new, **settings)), atol=1e-2)


@pytest.mark.parametrize("keep_memory", [True, False])
def test_an_update_can_be_taken_back_or_settled(tiny_llama, retrained, expected, keep_memory):
    backend = start(tiny_llama, keep_memory=keep_memory)
    logprobs(backend)  # captures a graph, which holds the weights' addresses
    for version, settled in (1, 0), (2, 2):
        backend.update_weights(retrained, version)
        assert torch.equal(logprobs(backend), expected[1])
        backend.settle_weights(settled)
        assert torch.equal(logprobs(backend), expected[bool(settled)])
    with pytest.raises(WorkerError, match="version 0"):
        backend.settle_weights(0)


def shorten(tensors):
    tensors["model.norm.weight"] = tensors["model.norm.weight"][1:].clone()


def quantize(tensors):
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.int8)


def add_a_bias(tensors):
    tensors["model.layers.1.mlp.down_proj.bias"] = torch.ones(128)


def narrow(tensors):
    tensors.update({name: tensor.half() for name, tensor in tensors.items()})


@pytest.mark.parametrize(
    ("change", "by_headers", "text"),
    [
        (shorten, True, r"model.norm.weight .* has the shape \[127\]"),
        (lambda tensors: tensors.pop("model.norm.weight"), True, "norm.weight is in no weight"),
        (quantize, True, "norm.weight .* has the type I8, and the running model's F32"),
        (add_a_bias, True, "down_proj.bias .* is not in the running model"),
        (spoil_the_last_layer, False, "layers.1.self_attn.o_proj.weight .* holds NaN"),
        (narrow, False, "is stored in another shape or type"),
    ],
)
def test_a_bad_checkpoint_leaves_the_old_weights(
    tiny_llama, tmp_path, expected, change, by_headers, text
):
    backend = start(tiny_llama, store := Store())
    bad = changed(tiny_llama, tmp_path / "bad", change)
    with pytest.raises(ConfigError, match=text) if by_headers else nullcontext():
        backend.check_weights(bad)
    with pytest.raises(ConfigError, match=text):
        backend.update_weights(bad, 1)
    assert torch.equal(logprobs(backend), expected[0])
    assert torch.equal(logprobs(start(without_weights(bad, tmp_path), store)), expected[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_values_are_finite_even_if_their_sum_is_not(dtype):
    values = torch.full((100,), torch.finfo(dtype).max, dtype=dtype)
    assert is_finite(values)
    for bad in "nan", "inf", "-inf":
        for others in values.clone(), torch.ones_like(values):
            others[37] = float(bad)
            assert not is_finite(others)


@pytest.mark.parametrize(("is_whole", "wanted"), [(False, 0), (True, 0), (True, 1)])
def test_a_replacement_takes_the_version_that_it_is_told(
    tiny_llama, retrained, tmp_path, expected, monkeypatch, is_whole, wanted
):
    backend = start(tiny_llama, store := Store())
    if not is_whole:
        kill_at(monkeypatch, "layers.1")
    with nullcontext() if is_whole else pytest.raises(Killed):
        backend.update_weights(retrained, 1)
    backend = start(without_weights(tiny_llama, tmp_path), store, weights_version=wanted)
    assert torch.equal(logprobs(backend), expected[wanted])
    assert not store.names("weights/aside")


def test_half_a_load_counts_for_nothing(tiny_llama, retrained, expected, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        kill_at(patch, "layers.1")
        start(retrained, store := Store())
    assert store.names("weights/")
    assert torch.equal(logprobs(start(tiny_llama, store)), expected[0])


@pytest.mark.parametrize("settings", [{}, GPU])
def test_a_cache_of_another_size_takes_the_place_of_the_old(tiny_llama, settings):
    with doubled_gpu() if settings else nullcontext():
        backend = start(tiny_llama, store := Store(), blocks=3, **settings)
        backend.allocate(BLOCKS)
        assert not backend.kv_found
        assert not backend.read_blocks([0, 1, 2, 3]).cpu().any()
        assert len(store.names("kv/")) == 1
        assert start(tiny_llama, store, **settings).kv_found


def test_a_replacement_captures_its_graphs_after_its_first_tokens(tiny_llama):
    with doubled_gpu() as gpu:
        count = PASSES_BEFORE_CAPTURE + 4
        whole = logprobs(start(tiny_llama, store := Store(), **GPU), count)
        gpu.graphs.clear()
        gpu.products = 0
        backend = start(tiny_llama, store, **GPU)
        assert not gpu.products
        assert not gpu.graphs
        gpu.events.clear()
        assert torch.allclose(logprobs(backend, count), whole, atol=1e-2)
        assert len(gpu.graphs) == 2
        assert gpu.events.count("replay") == 3


def test_a_device_that_cannot_share_serves_and_says_why(tiny_llama, retrained, monkeypatch):
    monkeypatch.setenv("QUEUED_CANNOT_SHARE", "1")
    with doubled_gpu():
        start(tiny_llama, store := Store(), **GPU)
        assert b"cuMemCreate gave CUDA_ERROR_NOT_SUPPORTED" in store.read(NOT_KEPT)
        backend = start(tiny_llama, store, **GPU)
        assert not backend.kv_found
        backend.update_weights(retrained, 1)
        assert torch.equal(logprobs(backend), logprobs(start(retrained, **GPU)))
