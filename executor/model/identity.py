"""The parts of a model's identity that come from the settings. Pure functions.

What changes only the rounding is left out: the layout, the device, the backend and its kernels.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from executor.model.config import Model
from stepring.identity.folder import FORMATS, Loader
from stepring.identity.parts import CHAT_TEMPLATE, as_part, parse_json
from stepring.v1.worker_pb2 import Spec

# vLLM's options that change no token. Any other counts, so a new one errs towards a refusal.
INERT_OPTIONS = (
    # Where the weights come from. The hash of the files covers what they are.
    "load_format model_loader_extra_config ignore_patterns download_dir safetensors_* pt_load_* "
    "use_tqdm_on_load max_parallel_loading_workers hf_token trust_remote_code served_model_name "
    "allow_deprecated_quantization seed "
    # Kernels and compilation
    "enforce_eager *cudagraph* optimization_level performance_mode ir_op_priority *_backend "
    "disable_cascade_attn enable_flashinfer_autotune specialize_active_lora "
    # Layout and memory
    "disable_custom_all_reduce disable_nccl_* enable_dbo dbo_* ubatch_size *eplb* "
    "expert_placement_strategy enable_ep_weight_filter *_interleave_size *offload* "
    "enable_sleep_mode enable_cumem_allocator mamba_block_size mamba_cache_mode *_timeout* "
    # Logs, and vLLM's front end
    "*_log_* *logging* *metrics* *traces* *tracing profiler_config fail_on_environ_validation "
    "stream_interval tokens_only renderer_num_workers allowed_* *_mm_* media_io_kwargs"
)
# Tables of tuning options, in which only those count that lower the precision or skip keys.
TUNING_TABLES = ("additional_config", "attention_config", "compilation_config", "kernel_config")
LOSSY_OPTIONS = ("*quantization*", "*dtype*", "*_c8", "*sparse*")
UNSET: tuple[object, ...] = (None, False, "auto", {}, [])


def parts_of(model: Model, spec: Spec, loader: Loader) -> dict[str, str]:
    options: Any = parse_json(spec.backend_options or "{}")
    values: dict[str, object] = {
        "eos_token_ids": sorted(model.eos_token_ids),
        **{f"backend_options.{name}": value for name, value in _that_count(options)},
    }
    if model.chat_template:
        values[CHAT_TEMPLATE] = hashlib.sha256(model.chat_template.encode()).hexdigest()[:32]
    if thinking := model.thinking:
        values["thinking's start and stop"] = thinking.start_token_id, thinking.stop_token_id
        values["early_stopping_text"] = list(thinking.early_stop_token_ids)
    if not FORMATS.get(loader.format):
        values["backend_options.load_format"] = loader.format
    if loader.format == "dummy":
        values["backend_options.seed"] = options.get("seed", 0)
    if "long_factor" in json.dumps([model.config, options.get("hf_overrides")]):
        # vLLM goes by it to choose between LongRoPE's two sets of frequencies.
        values["max_model_len"] = spec.max_model_len
    return {"dtype": spec.dtype} | {name: as_part(value) for name, value in values.items()}


def _that_count(options: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    for name, value in options.items():
        if name in TUNING_TABLES:
            for key, inner in value.items() if isinstance(value, dict) else ():
                if inner not in UNSET and _matches(key, *LOSSY_OPTIONS):
                    yield f"{name}.{key}", inner
        elif value not in UNSET and not _matches(name, *INERT_OPTIONS.split()):
            yield name, value


def _matches(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
