"""vLLM's start-up options: the plug-in's own, those refused, and those that follow the daemon."""

import os

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from stepring.channel import DEFAULT_ADDRESS
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.identity import other_model

logger = init_logger("vllm.stepring")  # vLLM shows only the loggers under its own


class Options(BaseModel):
    """From `--additional-config '{"stepring": {...}}'`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = Field(
        default_factory=lambda: os.environ.get("STEPRING_TARGET", "").strip() or DEFAULT_ADDRESS
    )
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
    _refuse(problems)
    return options


def fit_to_daemon(config: VllmConfig, info: pb.Info, options: Options) -> None:
    """Gives `config` the daemon's sizes and limits, or raises a ValueError with each conflict."""
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    kv, limits = info.kv, info.limits
    if (
        info.model.architecture not in model.architectures
        or info.model.vocab_size != model.get_vocab_size()
    ):
        ours = _describe(model.model, "/".join(model.architectures), model.get_vocab_size())
        theirs = _describe(info.model.name, info.model.architecture, info.model.vocab_size)
        _refuse([f"vLLM was given {ours}, but the daemon runs {theirs}"])
    _refuse(other_model(config, info, options.daemon_model))

    # vLLM's count includes its null block, which the daemon never sees.
    blocks = cache.num_gpu_blocks_override or kv.device_blocks + 1
    longest = min(info.model.max_model_len, (blocks - 1) * kv.block_size)
    length = min(model.max_model_len, longest)
    problems = []
    if cache.user_specified_block_size and cache.block_size != kv.block_size:
        problems.append(f"--block-size is {cache.block_size}, and the daemon's is {kv.block_size}")
    for flag, value, most in (
        ("--num-gpu-blocks-override", blocks, kv.device_blocks + 1),
        ("--max-model-len", model.original_max_model_len or 0, longest),
        ("--max-logprobs", model.max_logprobs, limits.max_logprobs),
    ):
        if value > most or (flag, value) == ("--max-logprobs", -1):
            problems.append(f"{flag} is {value}, and the daemon allows at most {most}")
    if not scheduler.enable_chunked_prefill and length > limits.max_step_tokens:
        problems.append(
            f"--no-enable-chunked-prefill needs steps of {length} tokens, "
            f"and the daemon's --max-step-tokens is {limits.max_step_tokens}"
        )
    _refuse(problems)

    cache.block_size = kv.block_size
    # Or the platform would put its own size back when vLLM checks the config once more.
    cache.user_specified_block_size = True
    model.max_model_len = length
    scheduler.max_num_seqs = min(
        scheduler.max_num_seqs, limits.max_step_sequences, limits.max_live_sequences
    )
    scheduler.max_num_batched_tokens = min(scheduler.max_num_batched_tokens, limits.max_step_tokens)
    if scheduler.max_num_scheduled_tokens is not None:
        scheduler.max_num_scheduled_tokens = min(
            scheduler.max_num_scheduled_tokens, limits.max_step_tokens
        )
    if current_platform.is_cpu() and scheduler.scheduler_cls is None:
        # This platform turns it off for its own worker's sake, just after vLLM has copied the
        # user's choice into this other flag.
        scheduler.async_scheduling = config.parallel_config.disable_nccl_for_dp_synchronization
    _log_outcome(config, info)


def _unsupported(config: VllmConfig) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    used = {
        "--speculative-config": config.speculative_config,
        "--enable-lora": config.lora_config,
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
        "--quantization": model.quantization and not quantized,
        "--hf-overrides": model.hf_overrides,
        "--kv-cache-dtype": config.cache_config.cache_dtype != "auto" and not quantized,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
    }
    return [name for name, value in used.items() if value]


def _log_outcome(config: VllmConfig, info: pb.Info) -> None:
    model, scheduler = config.model_config, config.scheduler_config
    logger.info(
        "Fitted to the daemon: --block-size %d --max-model-len %d --max-num-seqs %d "
        "--max-num-batched-tokens %d, with asynchronous scheduling %s.",
        config.cache_config.block_size,
        model.max_model_len,
        scheduler.max_num_seqs,
        scheduler.max_num_batched_tokens,
        "on" if scheduler.async_scheduling else "off",
    )
    # These always have a value, so there is no telling whether the user gave one.
    logger.info(
        "The daemon computes in %s on %s. --dtype, --gpu-memory-utilization, --enforce-eager and "
        "vLLM's other options for loading, memory, kernels and compilation do not reach it.",
        info.model.dtype,
        info.device,
    )


def _describe(name: str, architecture: str, vocab_size: int) -> str:
    return f"{name} ({architecture}, a vocabulary of {vocab_size})"


def _refuse(problems: list[str]) -> None:
    if problems:
        raise ValueError(f"stepring's executor cannot start: {'; '.join(problems)}")
