"""What of a vLLM request the daemon can be told, and what is refused.

The checks make sure that a request can be put into the daemon's messages. The daemon checks the
rest, and refuses a request alone.
"""

import json

import numpy as np
from vllm.config import StructuredOutputsConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.structured_output.backend_guidance import process_for_additional_properties

from stepring.channel import MAX_MESSAGE_BYTES
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.image_inputs import check_features

# Fields of SamplingParams, each with the other ways in which an HTTP client can come to set it.
REFUSED = {"extra_args": "vllm_xargs, kv_transfer_params", "logprob_token_ids": ""}
MAX_OPTION_BYTES = MAX_MESSAGE_BYTES // 8
_LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST_COUNT = 2**32 - 1


def check_params(params: object) -> None:
    if not isinstance(params, SamplingParams):
        raise _refusal("pooling")
    for name, aliases in REFUSED.items():
        if getattr(params, name):
            raise _refusal(name, aliases)
    # vLLM gives the other numbers a range, but lets these be infinite or NaN.
    for name in ("temperature", "repetition_penalty"):
        if not (value := getattr(params, name)) <= _LARGEST:
            message = f"{name} must be a finite 32-bit number"
            raise VLLMValidationError(message, parameter=name, value=value)


def check_input(request: EngineCoreRequest, vocab_size: int) -> None:
    if request.mm_features:
        check_features(request.mm_features)
    if request.prompt_embeds is not None:
        raise _refusal("prompt_embeds")
    if request.resumable:
        raise _refusal("streaming input")
    # vLLM also admits ids that only the tokenizer has.
    for token in (min(request.prompt_token_ids), max(request.prompt_token_ids)):
        if not 0 <= token < vocab_size:
            message = f"token {token} is outside the model's vocabulary of {vocab_size}"
            raise VLLMValidationError(message, parameter="prompt")


def check_size(params: SamplingParams, vocab_size: int, options: StructuredOutputsConfig) -> None:
    """A conversion that fails here fails one request, and in vLLM's engine all of them."""
    size = to_sampling(params, 0, vocab_size, room=1).ByteSize()
    if params.structured_outputs:
        size += to_grammar(params.structured_outputs, options).ByteSize()
    if size > MAX_OPTION_BYTES:
        message = f"the sampling options take {size} bytes, and the limit is {MAX_OPTION_BYTES}"
        raise VLLMValidationError(message)


def to_sampling(
    params: SamplingParams, default_seed: int, vocab_size: int, room: int
) -> pb.Sampling:
    """Without its grammar. `room` is what vLLM's length limit leaves for the output."""
    stop_ids = {params.eos_token_id, *params.stop_token_ids} - {None}
    max_tokens, budget = min(params.max_tokens, room), params.thinking_token_budget
    return pb.Sampling(
        temperature=params.temperature,
        top_k=min(max(params.top_k, 0), _LARGEST_COUNT),
        # Rounded down to 0, these two would mean "off".
        top_p=max(params.top_p, _SMALLEST),
        repetition_penalty=max(params.repetition_penalty, _SMALLEST),
        min_p=params.min_p,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        seed=(default_seed if params.seed is None else params.seed) % 2**64,
        logprobs=_top_count(params.logprobs, vocab_size),
        prompt_logprobs=_top_count(params.prompt_logprobs, vocab_size),
        stop_token_ids=sorted(token for token in stop_ids if 0 <= token < vocab_size),
        max_tokens=max_tokens,
        min_tokens=min(params.min_tokens, max_tokens),
        thinking_budget=None if budget is None else min(budget, _LARGEST_COUNT),
        logit_bias=params.logit_bias,
        allowed_token_ids=params.allowed_token_ids,
        bad_words=[pb.TokenIds(token_ids=word) for word in params.bad_words_token_ids or ()],
    )


def to_grammar(params: StructuredOutputsParams, options: StructuredOutputsConfig) -> pb.Grammar:
    schema = params.json
    if schema is not None and (
        params.disable_additional_properties or options.disable_additional_properties
    ):
        schema = process_for_additional_properties(schema)
    grammar = pb.Grammar(
        compact_json=params.disable_any_whitespace or options.disable_any_whitespace
    )
    if schema is not None:
        grammar.json_schema = schema if isinstance(schema, str) else json.dumps(schema)
    elif params.json_object:
        grammar.json_object = True
    elif params.regex is not None:
        grammar.regex = params.regex
    elif params.choice is not None:
        grammar.choice.CopyFrom(pb.Choice(texts=params.choice))
    elif params.grammar is not None:
        grammar.context_free = params.grammar
    elif params.structural_tag is not None:
        grammar.structural_tag = params.structural_tag
    else:
        message = "structured_outputs names no constraint"
        raise VLLMValidationError(message, parameter="structured_outputs")
    return grammar


def _top_count(count: int | None, vocab_size: int) -> int | None:
    return vocab_size if count == -1 else count


def _refusal(name: str, aliases: str = "") -> VLLMValidationError:
    subject = f"{name} ({aliases})" if aliases else name
    return VLLMValidationError(f"stepring's executor does not support {subject}", parameter=name)
