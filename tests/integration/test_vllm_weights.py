"""What vLLM's own models make of a checkpoint that lacks a tensor. In process, on the CPU."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry

from tests.checkpoints import tiny_checkpoint
from tests.daemon import run_daemon
from workers.backends.vllm import missing_tensors, weights
from workers.errors import ConfigError

LAYER = "model.layers.1"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """Enters a folder's config. vLLM's groups need one too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        # Or vLLM would import itself anew to look at each class.
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())

        @contextmanager
        def enter(folder, **options):
            usual = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
            arguments = EngineArgs(str(folder), **usual | options)
            with set_current_vllm_config(config := arguments.create_engine_config()):
                if not torch.distributed.is_initialized():
                    store = f"file://{tmp_path_factory.mktemp('store')}/file"
                    init_distributed_environment(1, 0, store, 0, "gloo")
                destroy_model_parallel()
                initialize_model_parallel()
                yield config

        yield enter
    cleanup_dist_env_and_memory()


def empty_model(config):
    config.compilation_config.static_forward_context.clear()
    return initialize_model(config)


def missing_without(config, tensors, *names):
    model = empty_model(config)
    kept = [(name, tensor) for name, tensor in tensors.items() if name not in names]
    return missing_tensors.load_and_find_missing(model, kept)[1]


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe"])
def test_each_tensor_is_missed_by_its_own_name(configured, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, attention_bias=family == "llama")
    tensors = load_file(folder / "model.safetensors")
    with configured(tmp_path) as config:
        assert missing_without(config, tensors) == []
        for name in tensors:
            if "layers.0" not in name:
                assert missing_without(config, tensors, name) == [name]


def test_tensors_that_are_stored_fused_or_tied_are_not_missed(configured, tmp_path):
    folder = tiny_checkpoint(tmp_path, "granitemoe", tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    with configured(folder) as config:
        assert missing_without(config, tensors) == []
        found = missing_without(config, tensors, f"{LAYER}.block_sparse_moe.output_linear.weight")
        assert found[0] == f"{LAYER}.block_sparse_moe.experts.0.down_proj.weight"


def quantized(tensors):
    """Of GPTQ's shapes, with no g_idx, as some checkpoints are."""
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight"):
            yield name, tensor
            continue
        (outputs, inputs), stem = tensor.shape, name.removesuffix("weight")
        yield f"{stem}qweight", torch.full((inputs // 8, outputs), -1, dtype=torch.int32)
        yield f"{stem}qzeros", torch.zeros(inputs // 32, outputs // 8, dtype=torch.int32)
        yield f"{stem}scales", torch.ones(inputs // 32, outputs)


def test_a_quantized_checkpoint(configured, tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", quantization_config=GPTQ)
    tensors = dict(quantized(load_file(folder / "model.safetensors")))
    save_file(tensors, folder / "model.safetensors")  # where vLLM looks for the quantized layers
    with configured(folder, dtype="bfloat16") as config:
        assert missing_without(config, tensors) == []
        for kind in "qweight", "qzeros", "scales":
            for name in f"{LAYER}.self_attn.v_proj.{kind}", f"{LAYER}.mlp.down_proj.{kind}":
                assert missing_without(config, tensors, name) == [name]
        assert missing_without(config, tensors, "model.norm.weight") == ["model.norm.weight"]


def test_a_layer_that_is_quantized_as_it_loads(configured, tiny_llama):
    tensors, name = load_file(tiny_llama / "model.safetensors"), f"{LAYER}.mlp.up_proj.weight"
    with configured(tiny_llama) as config:
        for absent in [], [name]:
            model = empty_model(config)
            layer = model.get_submodule(f"{LAYER}.mlp.gate_up_proj")
            # As the fp8 method leaves it, which has no kernel for the cpu.
            weight = torch.nn.Parameter(layer.weight.to("meta"), requires_grad=False)
            weight.output_dim, weight.weight_loader = 0, layer.weight_loader
            layer.weight, layer.quant_method.uses_meta_device = weight, True
            kept = [each for each in tensors.items() if each[0] not in absent]
            assert missing_tensors.load_and_find_missing(model, kept)[1] == absent


def test_pickled_weights_are_checked_too(configured, tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    tensors = load_file(tiny_llama / "model.safetensors")
    del tensors[name := f"{LAYER}.self_attn.o_proj.weight"]
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with (
        configured(tmp_path) as config,
        missing_tensors.refused(config),
        pytest.raises(ConfigError, match=f"the tensor {name} is in no weight file"),
    ):
        get_model(vllm_config=config)


def test_a_tensor_that_maps_its_file_is_copied(tmp_path):
    save_file({"w": torch.ones(4096)}, path := tmp_path / "model.safetensors")
    modules = torch.nn.Module(), torch.nn.Module()
    for module in modules:
        with safe_open(path, "pt") as file:
            module.w = torch.nn.Parameter(file.get_tensor("w"))
    weights.detach_from_files(modules[0])
    with path.open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    assert [int(module.w.sum()) for module in modules] == [4096, 3072]


def test_a_daemon_exits_78_and_names_the_tensor(tmp_path):
    tensors = load_file(path := tiny_checkpoint(tmp_path, "qwen3_moe") / "model.safetensors")
    name = f"{LAYER}.mlp.experts.6.up_proj.weight"
    save_file({k: v.clone() for k, v in tensors.items() if k != name}, path)
    with run_daemon(tmp_path, backend="vllm", tp=2, ep=1, kv_blocks=8, wait=False) as daemon:
        assert daemon.process.wait(240) == 78
        assert f"the tensor {name} is in no weight file" in daemon.errors[0]
