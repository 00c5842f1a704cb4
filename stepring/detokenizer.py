"""Text from tokens that come one at a time."""

from collections.abc import Sequence
from typing import Protocol

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
MAX_CHARACTER_BYTES = 4


class Vocabulary(Protocol):
    special_ids: frozenset[int]

    def decode(self, token_ids: Sequence[int]) -> str: ...

    def token_bytes(self, token_id: int) -> bytes: ...


class StreamingDecoder:
    """Call it with each next token for its text. It holds back half a character.

    The library's DecodeStream cannot be flushed, and raises on some runs of byte tokens.
    """

    def __init__(self, codec: Vocabulary, after: Sequence[int]) -> None:
        self._codec = codec
        self._shown = list(after[-MAX_CHARACTER_BYTES:])
        while BROKEN in codec.decode(self._shown):
            del self._shown[0]
        self._held: list[int] = []

    def __call__(self, token_id: int) -> str:
        if token_id in self._codec.special_ids:
            return ""
        self._held.append(token_id)
        text = self.held_back()
        if not text or text.endswith(BROKEN):
            return ""
        self._shown, self._held = self._held, []
        return text

    def held_back(self) -> str:
        """What is left to show if no more tokens come."""
        before = self._codec.decode(self._shown)
        text = self._codec.decode(self._shown + self._held)
        return text[len(before) :] if text.startswith(before) else self._codec.decode(self._held)
