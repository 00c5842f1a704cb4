"""Text from tokens that come one at a time."""

from collections.abc import Mapping, Sequence
from typing import Protocol

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
MAX_CHARACTER_BYTES = 4
# Of tokens that never end on a whole character: how many are decoded together at most, and how many
# of the last are kept past that.
MAX_HELD, TAIL = 24, 12


class Vocabulary(Protocol):
    special_ids: frozenset[int]
    # Each token's text, if that is the same after any whole character. Else it is empty.
    whole_texts: Mapping[int, str]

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
        self._before = codec.decode(self._shown)
        self._held: list[int] = []
        self._sent = 0  # characters of the held tokens' text

    def __call__(self, token_id: int) -> str:
        if not self._held and (text := self._codec.whole_texts[token_id]):
            return text
        if token_id in self._codec.special_ids:
            return ""
        self._held.append(token_id)
        text = self._held_text()
        if not text or text.endswith(BROKEN):
            return self._settled_part(text)
        text, self._sent = text[self._sent :], 0
        self._shown, self._held = self._held, []
        self._before = self._codec.decode(self._shown)
        return text

    def held_back(self) -> str:
        """What is left to show if no more tokens come."""
        return self._held_text()[self._sent :]

    def special_spelling(self, token_id: int) -> str | None:
        """Of a special token, which adds nothing to the text."""
        if token_id not in self._codec.special_ids:
            return None
        return self._codec.token_bytes(token_id).decode(errors="replace").strip()

    def _held_text(self) -> str:
        text = self._codec.decode(self._shown + self._held)
        if text.startswith(self._before):
            return text[len(self._before) :]
        return self._codec.decode(self._held)

    def _settled_part(self, text: str) -> str:
        """What no later token can change. It also keeps the held tokens few."""
        if not self._codec.token_bytes(self._held[-1]):
            self._held.pop()
            return ""
        end = max(self._sent, len(text.rstrip(BROKEN)))
        if len(self._held) <= MAX_HELD:
            settled, self._sent = text[self._sent : end], end
            return settled
        # Some decoders show each byte of an unfinished character as a broken one.
        end = max(end, len(text) - (MAX_CHARACTER_BYTES - 1))
        settled = text[self._sent : end]
        # The first stay, since those decoders show all of a run of bytes as broken if its start is.
        del self._held[MAX_CHARACTER_BYTES:-TAIL]
        self._sent = max(0, len(self._held_text()) - (len(text) - end))
        return settled
