"""Has vLLM configure and build one rank's model without weights, to hear what it would refuse.

It changes vLLM's globals for good, so it runs in a process that ends afterwards.
"""

import json
import re
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.transformers_utils import config as vllms_files
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.worker_base import WorkerWrapperBase

from stepring._shared.weight_files import are_all_there
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.vllm import cpu_trial, environment, options
from workers.backends.vllm.cache import KvCacheLayout
from workers.backends.vllm.failures import REFUSALS, explained, summary
from workers.backends.vllm.hybrid import cpu as hybrid_cpu
from workers.backends.vllm.hybrid.checks import is_hybrid
from workers.backends.vllm.images.intake import Intake
from workers.backends.vllm.kept.storages import LARGE_BYTES
from workers.backends.vllm.servable import refuse_unservable
from workers.errors import ConfigError, WorkerError
from workers.placement import Placement
from workers.platform import memory

# Failures that come of having no tensors and no other ranks, and say nothing of the model.
_OF_THE_DRY_RUN = re.compile(r"\bmeta\b|not initialized", re.IGNORECASE)
_FACTORIES = torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn
_USUALLY_QUANTIZED = [
    *(f"self_attn.{name}_proj.qweight" for name in "qkvo"),
    *(f"mlp.{name}_proj.qweight" for name in ("gate", "up", "down")),
]


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Small ones are on the host, since constructors read them, as they do a map of experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FACTORIES or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensor = func(*args, **kwargs | {"device": "meta"})
        return tensor if tensor.nbytes >= LARGE_BYTES else func(*args, **kwargs | {"device": "cpu"})


def check(findings: Findings) -> None:
    spec = findings.spec
    environment.join(spec, Placement(0, 1, 0, 1, 0))
    _stand_in_for_headers(Path(spec.model_dir))
    has_states = is_hybrid(json.loads(spec.model_config))
    if has_states and spec.device == "cpu":
        hybrid_cpu.install()
    with explained("load the model"):
        config = EngineArgs(**options.engine_args(spec)).create_engine_config()
        refuse_unservable(config)
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            try:
                model = _build(spec, config)
            except WorkerError:
                raise
            except Exception as error:
                if _is_a_refusal(error):
                    _blame_a_layer(error, spec, config)
                    raise
                findings.notes.append(
                    "only a load can tell whether vLLM runs this model's layers, since it cannot "
                    f"build them without weights: {summary(error)}"
                )
                return
            _check_size(model, spec)
            if spec.device != "npu":  # whose runner describes the layers' KV in its own way
                _check_attention(spec, config, has_states=has_states)
            if spec.limits.max_images:
                _check_images(spec, config)
            if spec.device == "cpu" and (method := config.model_config.quantization):
                torch.compiler.set_stance("force_eager")
                notes = cpu_trial.try_kernels(model, method, config.model_config.dtype)
                findings.notes.extend(notes)


def _stand_in_for_headers(folder: Path) -> None:
    """GPTQ and AWQ look in the weight files for the layers that are quantized."""
    if are_all_there(folder):  # some would pass for a model that is quantized only in part
        return
    index = folder / "model.safetensors.index.json"
    try:
        names = list(json.loads(index.read_bytes())["weight_map"])
    except (OSError, ValueError, LookupError, TypeError):
        names = _USUALLY_QUANTIZED
    headers = {name: {"dtype": "I32" if name.endswith("qweight") else "F16"} for name in names}
    vllms_files._read_safetensors_metadata_in_dir = lambda _: headers


def _build(spec: Spec, config: VllmConfig) -> nn.Module:
    """The first rank's part of every layer, whichever stage would have it."""
    ranks = spec.tp * spec.dp
    sizes = {"_TP": spec.tp, "_DP": spec.dp, "_EP": ranks, "_WORLD": ranks}
    for name in *sizes, "_PP", "_PCP", "_DCP":
        setattr(parallel_state, name, _group(sizes.get(name, 1)))
    if spec.device == "npu":
        # Its worker puts vllm-ascend's layers in the place of vLLM's, and leaves the device alone.
        place = {"local_rank": 0, "rank": 0, "distributed_init_method": ""}
        arguments = {"vllm_config": config, "shared_worker_lock": threading.Lock(), **place}
        WorkerWrapperBase(rpc_rank=0).init_worker([arguments])
        from vllm_ascend.distributed import parallel_state as ascends_state
        from vllm_ascend.ops.fused_moe import fused_moe_0_23_0
        from vllm_ascend.ops.rotary_embedding import (
            AscendDeepseekScalingRotaryEmbedding as DeepseekRope,
        )

        ascends_state._MC2 = _group(ranks)
        torch.distributed.get_rank = lambda group=None: 0  # which quantized experts ask for
        fused_moe_0_23_0.setup_moe_comm_method = lambda _: None  # which needs HCCL and the device
        # It would compute its tables on the device.
        DeepseekRope._set_cos_sin_cache = lambda *_, **__: None
    with _LargeTensorsOnMeta():
        model: nn.Module = initialize_model(config)
    return model


def _group(size: int) -> SimpleNamespace:
    places = dict.fromkeys(["rank", "local_rank", "rank_in_group"], 0)
    inner = SimpleNamespace(rank=lambda: 0, size=lambda: size)
    ends = {"is_first_rank": True, "is_last_rank": True}
    return SimpleNamespace(world_size=size, device_group=inner, **ends, **places)


def _is_a_refusal(error: Exception) -> bool:
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    is_torchs = origin.is_relative_to(Path(torch.__file__).parent)
    return isinstance(error, REFUSALS) and not (is_torchs or _OF_THE_DRY_RUN.search(str(error)))


def _blame_a_layer(error: Exception, spec: Spec, config: VllmConfig) -> None:
    """vLLM's message names no layer, and is often empty."""
    layer: Any = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(owner := frame.f_locals.get("self"), LinearBase | FusedMoE):
            layer = frame.f_locals.get("prefix") or type(owner).__name__
        if layer and "/quantization/" in frame.f_code.co_filename:
            is_split = spec.tp > 1 and frame.f_code.co_name != "get_quant_method"
            raise ConfigError(
                f"vLLM on {spec.device} cannot run {layer} as {config.model_config.quantization} "
                f"has quantized it{f' and --tp {spec.tp} splits it' * is_split}: "
                f"{_reason(error)}. "
                f"Use {'another --tp or ' * is_split}another checkpoint"
            ) from error
    if layer and spec.tp > 1 and isinstance(error, AssertionError):
        raise ConfigError(
            f"vLLM cannot split {layer} evenly for --tp {spec.tp}: {_reason(error)}. "
            "Use another --tp"
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the checkpoint's description lacks {error}"
    if not str(error):
        return f"it fails at `{traceback.extract_tb(error.__traceback__)[-1].line}`"
    # Of the kernels that it has weighed, the last is the one that asks the least.
    return " ".join(str(error).rpartition("cannot implement due to:")[2].split())[:400].rstrip(".")


def _check_attention(spec: Spec, config: VllmConfig, *, has_states: bool) -> None:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase)
    for layer in layers.values() if spec.device == "cpu" else ():
        if isinstance(layer, Attention) and not layer.attn_backend.supports_head_size(
            layer.head_size
        ):
            sizes = ", ".join(map(str, layer.attn_backend.get_supported_head_sizes()))
            raise ConfigError(
                f"vLLM on cpu has no attention for heads of size {layer.head_size}, only for "
                f"{sizes}. Use --backend torch, or another --device"
            )
    if not has_states:
        kinds = {name: layer.get_kv_cache_spec(config) for name, layer in layers.items()}
        KvCacheLayout(config, {name: kind for name, kind in kinds.items() if kind})


def _check_images(spec: Spec, config: VllmConfig) -> None:
    runner = SimpleNamespace(
        model_config=config.model_config,
        supports_mm_inputs=MULTIMODAL_REGISTRY.supports_multimodal_inputs(config.model_config),
        mm_budget=SimpleNamespace(get_encoder_budget=lambda: 0),
    )
    Intake(spec, runner)  # which tries the model's processor


def _check_size(model: nn.Module, spec: Spec) -> None:
    """Against all the memory there is, since the daemon to be replaced may hold some."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    shrinks = any(getattr(method, "uses_meta_device", False) for method in methods)
    if shrinks or options.offloads(spec):
        return
    size = sum(each.nbytes for each in model.parameters()) // max(1, spec.pp)
    if spec.device == "cpu":
        size, total = size * max(1, len(spec.device_ids)), psutil.virtual_memory().total
    else:
        device = next(iter(spec.device_ids), 0)
        total = torch.get_device_module(spec.device).get_device_properties(device).total_memory
    if size > total:
        where = "this machine" if spec.device == "cpu" else f"each {spec.device} device"
        raise ConfigError(
            f"the weights need {memory.format_bytes(size)} of {where}, which has "
            f"{memory.format_bytes(total)}. Spread them with --tp, --pp or --nodes, or use a "
            "quantized checkpoint"
        )
