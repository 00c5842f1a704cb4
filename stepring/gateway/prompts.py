"""Tokenizes prompts, but not to the end of one that cannot fit."""

from collections.abc import Sequence
from functools import partial

import grpc

from stepring import StepringError, TextCodec
from stepring.gateway.input_threads import GilShare

Prompt = str | list[int]
# Tokenizing takes over 100 times a text's size in memory. Text that has more than this for each
# token of the context is first counted in pieces.
USUAL_TOKEN_BYTES = 5
PIECE_CHARACTERS = 32 << 10
# More than a cut through a word or a special token adds.
TOKENS_PER_CUT = 64


def tokenize_in(
    share: GilShare,
    prompts: Sequence[Prompt],
    codec: TextCodec,
    max_model_len: int,
    field: str,
    add_special_tokens: bool = True,
) -> list[list[int]]:
    """A tokenizer that is not Python leaves the GIL free by itself."""
    work = partial(tokenize, prompts, codec, max_model_len, field, add_special_tokens)
    return share.call(work) if codec.encodes_in_python else work()


def tokenize(
    prompts: Sequence[Prompt],
    codec: TextCodec,
    max_model_len: int,
    field: str,
    add_special_tokens: bool = True,
) -> list[list[int]]:
    """Raises at the first that is longer than the context."""
    if any(_is_surely_longer(each, codec, max_model_len) for each in prompts):
        raise too_long(max_model_len, "more than that in the prompt", field)
    tokenized = []
    for prompt in prompts:
        ids = codec.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        if len(ids) > max_model_len:
            raise too_long(max_model_len, f"{len(ids)} in the prompt", field)
        tokenized.append(ids)
    return tokenized


def too_long(max_model_len: int, asked: str, field: str) -> StepringError:
    message = f"the model's maximum context length is {max_model_len} tokens, and this asks for "
    return StepringError(grpc.StatusCode.OUT_OF_RANGE, message + asked, field)


def _is_surely_longer(prompt: Prompt, codec: TextCodec, limit: int) -> bool:
    if not isinstance(prompt, str):
        return False
    usual_bytes = USUAL_TOKEN_BYTES * limit
    if len(prompt) <= usual_bytes and len(prompt.encode()) <= usual_bytes:
        return False
    count = 0
    for start in range(0, len(prompt), PIECE_CHARACTERS):
        piece = prompt[start : start + PIECE_CHARACTERS]
        count += max(0, len(codec.encode(piece, add_special_tokens=False)) - TOKENS_PER_CUT)
        if count > limit:
            return True
    return False
