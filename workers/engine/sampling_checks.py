"""The checks of a new sequence's options. Each raises a Refusal that names the field at fault."""

import math
from collections.abc import Iterable

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.errors import Refusal

FLOAT_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, math.inf),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
MAX_BIAS = 100


def check_sampling(sampling: pb.Sampling, spec: Spec) -> None:
    for name, (low, high) in FLOAT_RANGES.items():
        _check_range(f"sampling.{name}", getattr(sampling, name), low, high)
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(sampling, name)) > (most := spec.limits.max_logprobs):
            raise Refusal(f"sampling.{name}", f"{count} is over max_logprobs, {most}")
    if spec.no_prompt_logprobs and sampling.HasField("prompt_logprobs"):
        raise Refusal("sampling.prompt_logprobs", f"cannot be given: {spec.no_prompt_logprobs}")
    check_tokens("sampling.stop_token_ids", sampling.stop_token_ids, spec)
    if sampling.HasField("thinking_budget") and not spec.HasField("thinking"):
        raise Refusal(
            "sampling.thinking_budget",
            "the model has no known thinking tokens; name them with the daemon's "
            "--thinking-start and --thinking-stop",
        )
    if 0 < sampling.max_tokens < sampling.min_tokens:
        why = f"{sampling.min_tokens} is more than max_tokens, {sampling.max_tokens}"
        raise Refusal("sampling.min_tokens", why)
    if allowed := sampling.allowed_token_ids:
        if len(allowed) > spec.vocab_size:
            why = f"has {len(allowed)} entries, and the vocabulary only {spec.vocab_size}"
            raise Refusal("sampling.allowed_token_ids", why)
        check_tokens("sampling.allowed_token_ids", allowed, spec)
    if sampling.logit_bias:
        _check_bias(sampling, spec)
    if sampling.bad_words:
        _check_bad_words(sampling, spec)
    if sampling.HasField("grammar"):
        _check_grammar(sampling, spec)


def check_tokens(field: str, token_ids: Iterable[int], spec: Spec) -> None:
    if (highest := max(token_ids, default=0)) >= spec.vocab_size:
        raise Refusal(field, f"token {highest} is outside the vocabulary of {spec.vocab_size}")


def check_limit(field: str, amount: int, limit: str, spec: Spec) -> None:
    if amount > (most := getattr(spec.limits, limit)):
        raise Refusal(field, f"{amount} is over {limit}, {most}", pb.CODE_RESOURCE_EXHAUSTED)


def _check_bias(sampling: pb.Sampling, spec: Spec) -> None:
    field = "sampling.logit_bias"
    check_limit(field, len(sampling.logit_bias), "max_logit_bias", spec)
    check_tokens(field, sampling.logit_bias, spec)
    for value in sampling.logit_bias.values():
        _check_range(field, value, -MAX_BIAS, MAX_BIAS)


def _check_bad_words(sampling: pb.Sampling, spec: Spec) -> None:
    field, total = "sampling.bad_words", 0
    for word in sampling.bad_words:
        if not word.token_ids:
            raise Refusal(field, "one of them has no token")
        total += len(word.token_ids)
        check_limit(field, total, "max_bad_word_tokens", spec)
        check_tokens(field, word.token_ids, spec)


def _check_grammar(sampling: pb.Sampling, spec: Spec) -> None:
    if not sampling.grammar.HasField("compiled"):
        raise Refusal("sampling.grammar", "is not compiled: send what CompileGrammar gives for it")
    if not (sampling.stop_token_ids or spec.eos_token_ids):
        why = "a grammar needs one to end with, and the model has no end token"
        raise Refusal("sampling.stop_token_ids", why)
    if sampling.grammar.includes_thinking and sampling.HasField("thinking_budget"):
        why = "the text that a thinking_budget forces in would break the grammar"
        raise Refusal("sampling.grammar.includes_thinking", why)


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not (math.isfinite(value) and low <= value <= high):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise Refusal(field, f"must be finite and {bounds}, not {value:g}")
