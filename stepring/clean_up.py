"""transformers' `clean_up_tokenization_spaces`, for a whole text and for one that streams."""

import re
from collections.abc import Sequence

from stepring.detokenizer import StreamingDecoder, Vocabulary

# Each loses its spaces, in this order.
SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# What one of those can have before its last character.
UNFINISHED = " n'vr"
MAX_HELD = 64


def clean_up(text: str) -> str:
    for spaced in SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


class StreamingCleanUp:
    """Holds back a space until the text after it has decided whether it stays."""

    def __init__(self) -> None:
        self._held = ""

    def __call__(self, more: str) -> str:
        text = self._held + more
        cut = text.find(" ", len(text.rstrip(UNFINISHED)))
        if cut < 0:
            cut = len(text)
        elif len(text) - cut > MAX_HELD:
            cut = _safe_cut(text, cut)
        self._held = text[cut:]
        return clean_up(text[:cut])

    def flush(self, last: str) -> str:
        return clean_up(self._held + last)


class CleanedUpDecoder(StreamingDecoder):
    def __init__(self, codec: Vocabulary, after: Sequence[int]) -> None:
        super().__init__(codec, after)
        self._clean_up = StreamingCleanUp()

    def __call__(self, token_id: int) -> str:
        return self._clean_up(super().__call__(token_id))

    def held_back(self) -> str:
        return self._clean_up.flush(super().held_back())


def _safe_cut(text: str, at_least: int) -> int:
    """Within a long indent, far from its ends, which is all that the clean-up can shorten."""
    runs = list(re.finditer(" {16,}", text[at_least:]))
    return at_least + runs[-1].end() - 8 if runs else at_least
