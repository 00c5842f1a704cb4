"""What of a vLLM request the daemon can be told, and what is refused.

The checks cover everything for which the daemon would refuse a sequence. By then it would be too
late: vLLM puts blocks in its prefix cache as soon as it has scheduled them.
"""

import numpy as np
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

from stepring.v1 import executor_pb2 as pb

# Fields of SamplingParams, each with the other ways in which an HTTP client can come to set it.
REFUSED = {
    "allowed_token_ids": "",
    "bad_words": "",
    "extra_args": "vllm_xargs, kv_transfer_params",
    "logit_bias": "",
    "logprob_token_ids": "",
    "min_tokens": "",
    "prompt_logprobs": "echo with logprobs",
    "structured_outputs": "response_format, a required or named tool_choice",
    "thinking_token_budget": "",
}
_ZERO_IS_A_VALUE = ("prompt_logprobs", "thinking_token_budget")
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)


def check_params(params: object) -> None:
    if not isinstance(params, SamplingParams):
        raise _refusal("pooling")
    for name, aliases in REFUSED.items():
        value = getattr(params, name)
        if value or (name in _ZERO_IS_A_VALUE and value is not None):
            raise _refusal(name, aliases)
    # vLLM gives the other numbers a range, but lets these be infinite or NaN.
    for name in ("temperature", "repetition_penalty"):
        if not (value := getattr(params, name)) <= _LARGEST:
            message = f"{name} must be a finite 32-bit number"
            raise VLLMValidationError(message, parameter=name, value=value)


def check_input(request: EngineCoreRequest, vocab_size: int) -> None:
    if request.mm_features:
        raise _refusal("multimodal input")
    if request.prompt_embeds is not None:
        raise _refusal("prompt_embeds")
    if request.resumable:
        raise _refusal("streaming input")
    # vLLM also admits ids that only the tokenizer has.
    for token in (min(request.prompt_token_ids), max(request.prompt_token_ids)):
        if not 0 <= token < vocab_size:
            message = f"token {token} is outside the model's vocabulary of {vocab_size}"
            raise VLLMValidationError(message, parameter="prompt")


def to_sampling(params: SamplingParams, default_seed: int) -> pb.Sampling:
    """Without stop ids or a length: vLLM ends its requests, and counts on every row being run."""
    return pb.Sampling(
        temperature=params.temperature,
        top_k=min(max(params.top_k, 0), 2**32 - 1),
        # Rounded down to 0, these two would mean "off".
        top_p=max(params.top_p, _SMALLEST),
        repetition_penalty=max(params.repetition_penalty, _SMALLEST),
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        seed=(default_seed if params.seed is None else params.seed) % 2**64,
        logprobs=params.logprobs,
    )


def _refusal(name: str, aliases: str = "") -> VLLMValidationError:
    subject = f"{name} ({aliases})" if aliases else name
    return VLLMValidationError(f"stepring's executor does not support {subject}", parameter=name)
