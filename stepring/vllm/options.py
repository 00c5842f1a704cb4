"""vLLM's start-up options: the plug-in's own, and those that are refused."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from vllm import envs
from vllm.config import VllmConfig

from stepring.discovery import default_target


class Options(BaseModel):
    """From `--additional-config '{"stepring": {...}}'`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = Field(default_factory=default_target)
    dp_group: NonNegativeInt = 0
    daemon_model: str | None = None
    wait: float = Field(default=600, ge=0, allow_inf_nan=False)


def check_options(config: VllmConfig) -> Options:
    """Raises a ValueError that names every option that no daemon can carry."""
    problems = [f"{name} is not supported" for name in _unsupported(config)]
    problems += [f"{name} is the daemon's to set" for name in _for_workers(config)]
    try:
        options = Options.model_validate(config.additional_config.get("stepring", {}))
    except ValidationError as error:
        for each in error.errors():
            key = ".".join(map(str, ("stepring", *each["loc"])))
            problems.append(f"--additional-config {key}: {each['msg']}")
    refuse(problems)
    return options


def _unsupported(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    media = model.multimodal_config
    used = {
        "--kv-transfer-config or --kv-offloading-size": config.kv_transfer_config,
        "--ec-transfer-config": config.ec_transfer_config,
        "--weight-transfer-config": config.weight_transfer_config,
        "--profiler-config": config.profiler_config.profiler,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        # The engines of a dense model are each told that they are the only one.
        "--data-parallel-size": parallel.data_parallel_size > 1 or parallel.data_parallel_index,
        "--worker-extension-cls": parallel.worker_extension_cls,
        f"--runner {model.runner_type}": model.runner_type != "generate",
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-mm-embeds": media and media.enable_mm_embeds,
        "--mm-processor-cache-type shm": media and media.mm_processor_cache_type == "shm",
        "--mm-tensor-ipc torch_shm": media and media.mm_tensor_ipc == "torch_shm",
        "--media-io-kwargs for images": media and media.media_io_kwargs.get("image"),
        "--enable-return-routed-experts": model.enable_return_routed_experts,
        "--enable-sleep-mode": model.enable_sleep_mode,
        # Its requests would bypass the checks in frontend.py.
        "VLLM_USE_RUST_FRONTEND": envs.VLLM_USE_RUST_FRONTEND,
    }
    return [name for name, value in used.items() if value]


def _for_workers(config: VllmConfig) -> list[str]:
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    # vLLM and vllm-ascend also set it for a checkpoint that is already quantized.
    quantized = model.model_arch_config.quantization_config or model.quantization == "ascend"
    used = {
        "--tensor-parallel-size": parallel.tensor_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--speculative-config (as --speculate)": config.speculative_config,
        "--quantization": model.quantization and not quantized,
        "--hf-overrides": model.hf_overrides,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto" and not quantized,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
    }
    return [name for name, value in used.items() if value]


def refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError(f"stepring's executor cannot start: {'; '.join(problems)}")
