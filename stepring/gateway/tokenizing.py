"""vLLM's /tokenize and /detokenize."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from stepring import StepringError, TextCodec
from stepring.gateway.conversation import Conversation, Message
from stepring.gateway.fields import FIRST_ERROR, RequestBody, TokenIds, refused
from stepring.gateway.input_threads import GilShare
from stepring.gateway.logprobs import LogprobsWriter
from stepring.gateway.names import ModelCard
from stepring.gateway.prompts import tokenize_in

# Or the context, if that is more. Clients count a text's tokens to learn that it does not fit.
MAX_TOKENS = 1 << 17
ITEMS_AT_ONCE = 256


class TokenizerRequest(RequestBody):
    model: str | None = None

    @abstractmethod
    def answer(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Iterator[str]:
        """Runs in a thread, and gives JSON in fragments that each take little work."""


class TokenizeRequest(TokenizerRequest, Conversation):
    prompt: str | None = None
    messages: Annotated[list[Message], Field(min_length=1), FIRST_ERROR] = []
    add_special_tokens: bool | None = None  # a chat's template writes its own
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise refused("prompt", "give either it or messages")
        if self.images:
            raise refused(
                "messages", "images have no tokens here; see a chat's usage for their count"
            )
        return self

    def answer(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Iterator[str]:
        text = share.call(partial(self.render, codec)) if self.prompt is None else self.prompt
        adds = not self.messages if self.add_special_tokens is None else self.add_special_tokens
        field, limit = "messages" if self.messages else "prompt", _limit(card)
        try:
            [ids] = tokenize_in(share, [text], codec, limit, field, adds)
        except StepringError as error:
            raise _too_many(field, limit) if error.field else error from None
        spell = LogprobsWriter(codec).spelling if self.return_token_strs else None
        return _tokens(ids, card.max_model_len, spell)


class DetokenizeRequest(TokenizerRequest):
    tokens: TokenIds

    def answer(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Iterator[str]:
        if len(self.tokens) > _limit(card):
            raise _too_many("tokens", _limit(card))
        if (highest := max(self.tokens, default=0)) >= card.vocab_size:
            raise refused("tokens", f"{highest} is outside the vocabulary of {card.vocab_size}")
        work = partial(codec.decode, self.tokens, skip_special_tokens=False)
        return _prompt(share.call(work) if codec.encodes_in_python else work())


def _tokens(
    ids: Sequence[int], max_model_len: int, spell: Callable[[int], str] | None
) -> Iterator[str]:
    yield f'{{"count":{len(ids)},"max_model_len":{max_model_len},"tokens":'
    yield from _array(ids, str)
    yield ',"token_strs":'
    yield from _array(ids, spell) if spell else ["null"]
    yield "}"


def _array(ids: Sequence[int], write: Callable[[int], str]) -> Iterator[str]:
    yield "["
    for start in range(0, len(ids), ITEMS_AT_ONCE):
        yield "," * bool(start) + ",".join(map(write, ids[start : start + ITEMS_AT_ONCE]))
    yield "]"


def _prompt(text: str) -> Iterator[str]:
    yield '{"prompt":"'
    for start in range(0, len(text), ITEMS_AT_ONCE):
        yield json.dumps(text[start : start + ITEMS_AT_ONCE], ensure_ascii=False)[1:-1]
    yield '"}'


def _limit(card: ModelCard) -> int:
    return max(MAX_TOKENS, card.max_model_len)


def _too_many(field: str, limit: int) -> StepringError:
    return refused(field, f"it has more than the limit of {limit} tokens")
