"""One model's deployment in the shape of Ray's `LLMConfig`, and what it means for a daemon."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import ray
import yaml
from pydantic import BaseModel, ConfigDict, Field, model_validator

Options = dict[str, Any]

# vLLM's engine arguments that are settings of `stepring serve`.
SETTINGS = {
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "pipeline_parallel_size": "pp",
    "block_size": "block_size",
    "revision": "revision",
    "chat_template": "chat_template",
    "dtype": "dtype",
    "gpu_memory_utilization": "memory_fraction",
    "max_model_len": "max_model_len",
    "max_num_batched_tokens": "max_step_tokens",
    "max_num_seqs": "max_step_sequences",
    "num_gpu_blocks_override": "kv_blocks",
    "swap_space": "swap_gib",
}
WORKER_FACTORS = ("tp", "dp", "pp", "cp")
HANDLED_HERE = ("kv_transfer_config", "enable_prefix_caching", "enable_expert_parallel")
ALWAYS_SO = {
    "enable_chunked_prefill": True,
    "dtype": "auto",
    "trust_remote_code": False,
}
DTYPES = {"half": "float16", "float": "float32"}
# For each kind of device, Ray's resource and a file that its driver makes.
ACCELERATORS = {"npu": ("NPU", "/dev/davinci_manager"), "cuda": ("GPU", "/dev/nvidiactl")}


class ConfigModel(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _as_dict(cls, given: object) -> object:
        if isinstance(given, str | os.PathLike):
            try:
                given = yaml.safe_load(Path(given).read_bytes())
            except (OSError, yaml.YAMLError) as error:
                raise ValueError(f"cannot read {given}: {error}") from None
        elif isinstance(given, BaseModel):  # Ray's own
            given = given.model_dump(exclude_unset=True)
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value is not None}
        return given


class ModelLoadingConfig(ConfigModel):
    model_id: Annotated[str, Field(min_length=1)]
    model_source: str | None = None


class LLMConfig(ConfigModel):
    """`experimental_configs["stepring"]` takes any setting of `stepring serve`, by its TOML key."""

    model_loading_config: ModelLoadingConfig
    engine_kwargs: Options = {}
    deployment_config: Options = {}
    accelerator_type: str | None = None
    # Ray's own class fills in "gpu" by itself, so only "cpu" says anything.
    accelerator_config: dict[Literal["kind"], Literal["gpu", "cpu"]] = {}
    runtime_env: Options | None = None
    experimental_configs: dict[Literal["stepring"], Options] = {}
    llm_engine: Literal["vLLM"] = "vLLM"
    log_engine_metrics: Literal[False] = False

    @property
    def model_id(self) -> str:
        return self.model_loading_config.model_id

    def settings(self, role: str) -> Options:
        """Of `stepring serve`. Those that it alone can judge are refused when a replica starts."""
        engine = {
            key: value
            for key, value in self.engine_kwargs.items()
            if value not in (None, ALWAYS_SO.get(key))
        }
        settings = {SETTINGS[key]: engine.pop(key) for key in SETTINGS if key in engine}
        if "dtype" in settings:
            settings["dtype"] = DTYPES.get(settings["dtype"], settings["dtype"])
        if engine.get("enable_expert_parallel") is False:
            settings["ep"] = 1
        if role != "standard":
            connector = engine["kv_transfer_config"].get("kv_connector") or ""
            settings["kv_transport"] = "mooncake" if "Mooncake" in connector else "grpc"
        if others := {key: value for key, value in engine.items() if key not in HANDLED_HERE}:
            settings["backend_options"] = others
        settings |= {
            "model": self.model_loading_config.model_source or self.model_id,
            "model_name": self.model_id,
            "role": role,
            "device": self._device(),
        }
        if settings["device"] == "cpu":
            settings["bind_cpus"] = False  # replicas on one node would choose the same cores
        return settings | self._own_settings

    def actor_options(self, settings: Options) -> Options:
        """What a replica reserves: a device for each of its daemon's workers."""
        workers = math.prod(int(settings.get(size, 1)) for size in WORKER_FACTORS)
        by_device: dict[str, Options] = {
            "cpu": {"num_cpus": workers},
            "cuda": {"num_cpus": 1, "num_gpus": workers},
            "npu": {"num_cpus": 1, "resources": {"NPU": workers}},
        }
        options = by_device[settings["device"]]
        extra = {"accelerator_type": self.accelerator_type, "runtime_env": self.runtime_env}
        return options | {key: value for key, value in extra.items() if value}

    @property
    def _own_settings(self) -> Options:
        return self.experimental_configs.get("stepring", {})

    def _device(self) -> str:
        if device := self._own_settings.get("device"):
            return str(device)
        if self.accelerator_config.get("kind") == "cpu":
            return "cpu"
        if self.accelerator_type:
            return "npu" if self.accelerator_type.lower().startswith("ascend") else "cuda"
        for device, (resource, file) in ACCELERATORS.items():
            if resource in ray.cluster_resources() if ray.is_initialized() else Path(file).exists():
                return device
        return "cpu"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        engine, own = self.engine_kwargs, self._own_settings
        sizes = {key: engine.get(key) for key in SETTINGS if SETTINGS[key] in WORKER_FACTORS}
        for key, size in (sizes | {key: own.get(key) for key in WORKER_FACTORS}).items():
            if size is not None and not (type(size) is int and size > 0):
                raise ValueError(f"{key} must be a whole number from 1, not {size!r}")
        for key in "enable_prefix_caching", "enable_expert_parallel":
            if not isinstance(engine.get(key), bool | None):
                raise ValueError(f"{key} must be true or false, not {engine[key]!r}")
        if not isinstance(engine.get("kv_transfer_config") or {}, Mapping):
            raise ValueError("engine_kwargs.kv_transfer_config must be a mapping")
        if own.get("device", "cpu") not in ("cpu", *ACCELERATORS):
            raise ValueError("the device must be cpu, cuda or npu")
        if taken := own.keys() & {"listen", "model_name", "role", "nodes", "device_ids"}:
            raise ValueError(f"a replica sets {', '.join(sorted(taken))} by itself")
        return self


def deep_merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Options:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = deep_merge(base[key], value) if both else value
    return merged
