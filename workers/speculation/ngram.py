"""Drafts what followed the longest earlier match of a sequence's last tokens.

Each guess is compared with the token that came, drafted or not. So a sequence learns how far a
match of each length can be trusted, and pays no pass for the lesson.
"""

import sys

from workers.sequence import Sequence
from workers.speculation.drafter import Drafter, Record

MAX_VOCAB_SIZE = sys.maxunicode + 1  # a token is a character, so that str.rfind can search
_WINDOW = 32768  # tokens that are searched
# Matches by their length, and how often the next token repeats in chat and edits together.
_GRADES = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 5, 5, 6)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9)
_LONGEST = len(_GRADES) - 1  # any longer match counts as this
_PRIOR_WEIGHT, _FADING = 4, 0.97


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        self._matchers: dict[int, _Matcher] = {}

    def chances(self, sequence: Sequence, known: int, most: int) -> list[float]:
        if (matcher := self._matchers.get(sequence.id)) is None:
            matcher = self._matchers[sequence.id] = _Matcher()
        if known > (seen := len(matcher.text)):
            matcher.follow(sequence.token_ids[seen:known])
        if not (length := matcher.length):
            return []
        most = min(most, len(matcher.text) - matcher.source)
        return [matcher.chances[grade] for grade in _grades(length, most)]

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        sources = {sequence: self._matchers[sequence.id].source for sequence in counts}
        return {each: each.token_ids[at : at + counts[each]] for each, at in sources.items()}

    def release(self, sequence_ids: list[int]) -> None:
        for id_ in sequence_ids:
            self._matchers.pop(id_, None)


class _Matcher:
    """The `length` tokens before `source` are the text's last, so the one there is the guess."""

    def __init__(self) -> None:
        self.text = ""
        self.source = self.length = 0
        self.chances = list(_PRIORS)
        self._records = [Record() for _ in _PRIORS]

    def follow(self, token_ids: list[int]) -> None:
        start = len(self.text)
        self.text = text = self.text + "".join(map(chr, token_ids))
        for token in text[start:]:
            if not self.length:
                break
            grade, is_hit = _GRADES[min(self.length, _LONGEST)], text[self.source] == token
            (record := self._records[grade]).add(is_hit, 1, _FADING)
            self.chances[grade] = record.chance(_PRIORS[grade], _PRIOR_WEIGHT)
            self.source, self.length = self.source + 1, (self.length + 1) * is_hit
        if not self.length:
            self._search()

    def _search(self) -> None:
        """Of the longest matches, the latest. Each try goes on leftwards from the one before."""
        text, start, end = self.text, max(0, len(self.text) - _WINDOW), len(self.text) - 1
        while self.length < _LONGEST:
            length = self.length + 1
            if (found := text.rfind(text[-length:], start, end)) < 0:
                return
            self.source = end = found + length
            self.length = length


def _grades(length: int, count: int) -> tuple[int, ...]:
    """Of a match as it grows."""
    grades = _GRADES[length : length + count]
    return grades + _GRADES[-1:] * (count - len(grades))
