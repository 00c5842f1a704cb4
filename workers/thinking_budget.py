"""A sequence's thinking budget. Its state follows from the tokens, so none is ever handed over."""

from collections.abc import Iterable, Sequence

from stepring.v1.executor_pb2 import Thinking


class ThinkingBudget:
    def __init__(
        self, tokens: int, thinking: Thinking, eos_ids: Iterable[int], prompt: Sequence[int]
    ) -> None:
        self._start, self._stop = thinking.start_token_id, thinking.stop_token_id
        self._text = list(thinking.early_stop_token_ids)
        self._left = tokens
        self._forced = 0  # tokens of the text that are in
        self._seen = len(prompt)
        # An earlier turn may have been cut off while thinking, or only mention the start token.
        marks = {self._start, self._stop, *eos_ids}
        self._is_thinking = next((t for t in reversed(prompt) if t in marks), None) == self._start

    def forced_after(self, token_ids: list[int]) -> int | None:
        """The token that must follow, if any. Reads only those that it has not seen."""
        for token in token_ids[self._seen :]:
            self._follow(token)
        self._seen = len(token_ids)
        return self._due

    @property
    def _due(self) -> int | None:
        return self._text[self._forced] if self._is_thinking and not self._left else None

    def _follow(self, token: int) -> None:
        if token == self._due:
            self._forced = (self._forced + 1) % len(self._text)
            self._is_thinking = self._forced > 0
        elif self._is_thinking and token != self._stop:
            self._left, self._forced = max(0, self._left - 1), 0
        else:
            self._is_thinking, self._forced = token == self._start, 0
