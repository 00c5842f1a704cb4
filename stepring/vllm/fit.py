"""Fits vLLM to the first daemon that it meets, and makes sure that each later one still fits."""

import json
import os

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from stepring.client import Client
from stepring.identity.parts import (
    CHAT_TEMPLATE,
    as_part,
    differences,
    in_order,
    parse_json,
    without_weights,
)
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.identity import other_model
from stepring.vllm.options import Options, refuse

logger = init_logger("vllm.stepring")  # vLLM shows only the loggers under its own


class Fit:
    def __init__(self, config: VllmConfig, options: Options, client: Client) -> None:
        self._config, self._options, self._client = config, options, client
        self._first: pb.Info | None = None
        self._fingerprint = ""

    def vet(self, info: pb.Info) -> None:
        """Raises a ValueError with each conflict."""
        if self._first is None:
            self._fit_adapters()
            _fit_to_daemon(self._config, info, self._options)
            self._first = info
        elif problems := self._other_model(self._first, info) or _too_small(self._config, info):
            raise ValueError(f"it came back changed: {'; '.join(problems)}")
        self._fingerprint = info.model.weights_fingerprint

    def _fit_adapters(self) -> None:
        if lora := self._config.lora_config:
            if not (slots := self._client.list_loras().max_loras):
                refuse(["--enable-lora needs a daemon that takes adapters: see its --max-loras"])
            lora.max_loras = slots

    def _other_model(self, first: pb.Info, info: pb.Info) -> list[str]:
        """Other weights may do, but vLLM has the config and the tokenizer in its memory."""
        if info.model.weights_fingerprint in (first.model.weights_fingerprint, self._fingerprint):
            return []
        before, now = (
            in_order(without_weights(each.model.identity_parts)) for each in (first, info)
        )
        if why := differences(before, "the first daemon", now, "this one"):
            return [why]
        if info.model.weights_updates:
            return []
        return other_model(self._config, info, self._options.daemon_model)


def _fit_to_daemon(config: VllmConfig, info: pb.Info, options: Options) -> None:
    """Gives `config` the daemon's sizes and limits, or raises a ValueError with each conflict."""
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    kv, limits = info.kv, info.limits
    if (
        info.model.architecture not in model.architectures
        or info.model.vocab_size != model.get_vocab_size()
    ):
        ours = _describe(model.model, "/".join(model.architectures), model.get_vocab_size())
        theirs = _describe(info.model.name, info.model.architecture, info.model.vocab_size)
        refuse([f"vLLM was given {ours}, but the daemon runs {theirs}"])
    refuse(other_model(config, info, options.daemon_model))
    if CHAT_TEMPLATE in info.model.identity_parts:
        logger.warning("vLLM does not use the daemon's --chat-template; give it the same file")

    # vLLM's count includes its null block, which the daemon never sees.
    blocks = cache.num_gpu_blocks_override or kv.device_blocks + 1
    longest = min(info.model.max_model_len, (blocks - 1) * kv.block_size)
    length = min(model.max_model_len, longest)
    problems = []
    if kv.states:
        problems += _fit_to_states(config)
    if current_platform.is_cpu() and model.use_mla:
        # Each time that it checks the config, this platform turns chunks off for a latent cache.
        os.environ["VLLM_MLA_DISABLE"] = "1"
        scheduler.enable_chunked_prefill = True
    # vllm-ascend enlarges a hybrid model's blocks, whatever the user gave.
    is_given = cache.user_specified_block_size and not cache.mamba_page_size_padded
    if is_given and cache.block_size != kv.block_size:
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
    problems += _other_processor_options(config, info)
    refuse(problems)

    cache.block_size = kv.block_size
    # Or the platform would put its own size back when vLLM checks the config once more.
    cache.user_specified_block_size = True
    model.max_model_len = length
    scheduler.max_num_seqs = min(
        scheduler.max_num_seqs, _most_rows(limits), kv.states or limits.max_live_sequences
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


def _fit_to_states(config: VllmConfig) -> list[str]:
    """For a hybrid model, whose prefix caching vLLM turns on only when it is asked to."""
    if current_platform.is_cpu() and torch.cpu._is_amx_tile_supported():
        # Each time that it checks the config, this platform turns chunks off for its AMX kernels.
        torch.cpu._is_amx_tile_supported = lambda: False
        config.scheduler_config.enable_chunked_prefill = True
    if config.cache_config.enable_prefix_caching:
        return ["--enable-prefix-caching is not supported for a hybrid model"]
    return []


def _other_processor_options(config: VllmConfig, info: pb.Info) -> list[str]:
    """vLLM counts an image's tokens, and the daemon makes its pixels."""
    media = config.model_config.multimodal_config
    if not (media and info.limits.max_images):
        return []
    ours = as_part(parse_json(json.dumps(media.mm_processor_kwargs or {})))
    theirs = info.model.identity_parts.get("backend_options.mm_processor_kwargs", as_part({}))
    why = f"--mm-processor-kwargs is {ours}, and the daemon's mm_processor_kwargs is {theirs}"
    return [] if ours == theirs else [why]


def _most_rows(limits: pb.Limits) -> int:
    """In one of vLLM's batches, which is dealt into the steps that overlap."""
    return limits.max_step_sequences * (limits.overlapping_steps or 1)


def _too_small(config: VllmConfig, info: pb.Info) -> list[str]:
    """Fewer blocks will do, while they hold the longest request."""
    model, scheduler, kv, limits = (
        config.model_config,
        config.scheduler_config,
        info.kv,
        info.limits,
    )
    if kv.block_size != (size := config.cache_config.block_size):
        return [f"vLLM has --block-size {size}, and the daemon's is now {kv.block_size}"]
    longest = min(info.model.max_model_len, kv.device_blocks * kv.block_size)
    return [
        f"vLLM has {flag} {value}, and the daemon now allows at most {most}"
        for flag, value, most in (
            ("--max-model-len", model.max_model_len, longest),
            ("--max-num-seqs", scheduler.max_num_seqs, _most_rows(limits)),
            ("--max-num-seqs", scheduler.max_num_seqs, kv.states or limits.max_live_sequences),
            ("--max-num-batched-tokens", scheduler.max_num_batched_tokens, limits.max_step_tokens),
        )
        if value > most
    ]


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
