"""Turns a spec into vLLM's EngineArgs, and says which of them a user may not set."""

import difflib
import json
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm import speculation
from workers.backends.vllm.hybrid import checks as hybrid
from workers.backends.vllm.images import checks as images

# Why an option is refused, and the patterns of the names that the reason holds for.
_REFUSED = {
    "use --model": "model model_weights hf_config_path",
    "use --revision": "revision",
    "use --dtype": "dtype",
    "use --max-model-len": "max_model_len",
    "use --block-size": "block_size",
    "use --kv-blocks or --kv-gib": "num_gpu_blocks_override kv_cache_memory_bytes",
    "use --memory-fraction": "gpu_memory_utilization",
    "use --max-step-tokens": "max_num_batched_tokens",
    "use --max-step-sequences": "max_num_seqs",
    "use --tp": "tensor_parallel_size",
    "use --dp": "data_parallel_size",
    "use --pp": "pipeline_parallel_size",
    "use --ep": "enable_expert_parallel",
    "use --swap-gib": "kv_offloading_*",
    "use --bind-cpus": "numa_bind*",
    "stepring starts the workers and joins them itself": (
        "distributed_executor_backend data_parallel_* nnodes node_rank master_* ray_* "
        "enable_elastic_ep"
    ),
    "stepring cannot drive vLLM's context parallelism": "*_context_parallel_size",
    "use --speculate, --draft-model and --draft-tokens": "speculative_config spec_*",
    "use --overlap or --no-overlap": "async_scheduling",
    "the scheduler decides this, and vLLM's does not run": (
        "enable_prefix_caching prefix_caching_* enable_chunked_prefill schedul* "
        "*_partial_prefills long_prefill_token_threshold kv_events_config"
    ),
    "vllm-ascend allows it only behind its own KV connector": "additional_config.enable_kv_nz",
    "stepring moves KV itself": "kv_transfer_config ec_transfer_config",
    "a sequence has one block table for all layers, and at most one state": (
        "disable_hybrid_kv_cache_manager mamba_cache_mode mamba_block_size"
    ),
    "stepring's sampler takes the place of vLLM's": (
        "logits_processors logprobs_mode max_logprobs use_fp64_gumbel *generation_config "
        "structured_outputs_config reasoning_* additional_config.enable_reduce_sample "
        "additional_config.enable_async_exponential"
    ),
    "use --max-loras": "enable_lora max_loras max_cpu_loras",
    "use --max-lora-rank": "max_lora_rank",
    "stepring loads adapters itself, for the linear layers of a text model": (
        "lora_dtype fully_sharded_loras default_mm_loras enable_*_lora*"
    ),
    "workers take token ids and give token ids": (
        "runner convert pooler_config *tokenizer* enable_prompt_embeds enable_mm_embeds "
        "enable_return_routed_experts"
    ),
    "use --max-images": "language_model_only limit_mm_per_prompt",
    "stepring decodes images, and keeps them, itself": (
        "mm_processor_cache_* mm_shm_* mm_tensor_ipc mm_encoder_only skip_mm_profiling"
    ),
}
_COMPILE_OPTIONS = {"enforce_eager", "compilation_config", "optimization_level"}
_STATEFUL = (
    "enable_eplb dynamic_eplb calculate_kv_scales cpu_offload_gb offload_group_size "
    "layer_sharding hamming_sparse"
)
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM's slots come in
# Not the embedding, the head or the experts, whose slots would only take memory.
_LORA_MODULES = [f"{m}_proj" for m in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")]


def chosen(spec: Spec) -> dict[str, Any]:
    """The user's options."""
    options: dict[str, Any] = json.loads(spec.backend_options or "{}")
    return options


def problems(options: dict[str, Any], known: Collection[str]) -> Iterator[str]:
    """`known` has the fields of vLLM's EngineArgs."""
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            yield f"--backend-options: vLLM has no option {name!r}; the nearest is {nearest!r}"
    names = [name for name in options if name in known]
    additional = options.get("additional_config", {})
    if isinstance(additional, dict):
        names += [f"additional_config.{name}" for name, value in additional.items() if value]
    else:
        yield "--backend-options: 'additional_config' must be a JSON object"
    for name in names:
        if reason := _refusal(name):
            yield f"--backend-options cannot set {name!r}: {reason}"


def _refusal(name: str) -> str:
    for reason, patterns in _REFUSED.items():
        for pattern in patterns.split():
            if ("." in name) == ("." in pattern) and fnmatchcase(name, pattern):
                return reason
    return ""


def obstacle_to_keeping(spec: Spec) -> str:
    """An option under which the weights or the KV mean something only to the worker at hand."""
    options = chosen(spec)
    additional = options.get("additional_config", {})
    tables = options | additional | (additional.get("eplb_config") or {})
    return next((f"{name} is set" for name in _STATEFUL.split() if tables.get(name)), "")


def offloads(spec: Spec) -> bool:
    return any(chosen(spec).get(name) for name in ("cpu_offload_gb", "offload_group_size"))


def shares_lm_head(spec: Spec) -> bool:
    """vllm-ascend's DP groups then compute logits together, once a pass and for a fixed count."""
    match chosen(spec):
        case {"additional_config": {"finegrained_tp_config": dict(sizes)}}:
            return bool(sizes.get("lmhead_tensor_parallel_size"))
    return False


def block_size(spec: Spec) -> int:
    """What the platform's attention kernels allow; 0 leaves the choice to vLLM."""
    return 128 if spec.device == "npu" else -(-spec.block_size // 16) * 16


def lora_rank(spec: Spec) -> int:
    """Of vLLM's slots, or 0 if there are none."""
    return min(rank for rank in _LORA_RANKS if rank >= spec.max_lora_rank) if spec.max_loras else 0


def engine_args(spec: Spec) -> dict[str, Any]:
    limits = spec.limits
    args = chosen(spec) | {
        "model": spec.model_dir,
        "dtype": spec.dtype,
        "max_model_len": spec.max_model_len,
        "block_size": block_size(spec) or None,
        "max_num_batched_tokens": limits.max_step_tokens,
        # vLLM refuses more, and as each row has a token there never are more.
        "max_num_seqs": min(limits.max_step_sequences, limits.max_step_tokens),
        "tensor_parallel_size": spec.tp,
        "data_parallel_size": spec.dp,
        "pipeline_parallel_size": max(1, spec.pp),
        # Without it, vLLM splits each expert among all ranks.
        "enable_expert_parallel": spec.ep > 1,
        # No executor is made. Under this name a worker takes its rank, device and rendezvous as
        # they are given, and does not expect the other ranks to be on its node.
        "distributed_executor_backend": "external_launcher",
        "async_scheduling": spec.overlap,
        "enable_chunked_prefill": True,
        "disable_hybrid_kv_cache_manager": True,
        "runner": "generate",
        "skip_tokenizer_init": True,
        "language_model_only": True,
    }
    args.setdefault("use_tqdm_on_load", False)
    args |= speculation.engine_args(spec, args) | hybrid.engine_args(spec)
    args |= images.engine_args(spec, args)
    if spec.max_loras:
        # The last slot stays empty. vLLM marks the base model's tokens with slot -1, and its plain
        # torch kernels, which vllm-ascend also uses from rank 128 on, take that as an index.
        args |= {"enable_lora": True, "max_loras": spec.max_loras + 1}
        args["max_lora_rank"] = lora_rank(spec)
        args.setdefault("lora_target_modules", _LORA_MODULES)
    if spec.device == "cpu":
        # Any value turns off vLLM's own sizing, which does not know of cgroups.
        args["kv_cache_memory_bytes"] = 1
        # Compiling for the cpu takes minutes and a C++ compiler, so it has to be asked for.
        if not args.keys() & _COMPILE_OPTIONS:
            args["enforce_eager"] = True
    elif spec.memory_fraction:
        args["gpu_memory_utilization"] = spec.memory_fraction
    return args
