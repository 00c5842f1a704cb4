"""Tells a reasoning model's thinking from its answer, by the tokens, as the workers do."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepring import TextCodec
from stepring._shared.thinking import last_mark
from stepring.gateway.names import ModelCard


@dataclass(frozen=True)
class ThinkingRules:
    start_id: int
    stop_id: int
    is_open: bool  # in the prompt

    @classmethod
    def after(cls, prompt: Sequence[int], card: ModelCard) -> "ThinkingRules | None":
        if not card.thinking_ids:
            return None
        last = last_mark(prompt, *card.thinking_ids, card.eos_token_ids)
        return cls(*card.thinking_ids, is_open=last == card.thinking_ids[0])


class ThinkingReader:
    """Only an output's first token starts it. Later, an answer may well speak of that token."""

    def __init__(self, rules: ThinkingRules, codec: TextCodec) -> None:
        self.is_over = False
        self._rules = rules
        self._codec = codec
        self._decoder = codec.streaming_decoder()
        self._is_thinking = rules.is_open
        self._is_first = True

    def take(self, token_ids: Sequence[int], finish_reason: str | None) -> tuple[str, int]:
        """The thinking's text, and how many of the tokens come before the answer."""
        text, count = "", 0
        for id_ in token_ids[:-1] if finish_reason == "stop" else token_ids:
            is_first, self._is_first = self._is_first, False
            if is_first and id_ == self._rules.start_id:
                self._is_thinking = True
            elif self._is_thinking and id_ == self._rules.stop_id:
                self._is_thinking = False
                text += self._decoder.held_back()
            elif self._is_thinking:
                text += self._decoder(id_)
            elif is_first or self._codec.token_bytes(id_).strip(b"\n"):  # past the blank lines
                self.is_over = True
                break
            count += 1
        if finish_reason and self._is_thinking:
            text += self._decoder.held_back()
        return text, count
