"""A reasoning model's thinking: its budget, and a constraint that waits for its end."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from stepring.v1.executor_pb2 import Thinking
from workers.constraints.base import Constraint, Ruling
from workers.constraints.masks import Mask


class ThinkingBudget(Constraint):
    field = "thinking_budget"

    def __init__(self, tokens: int, thinking: Thinking, prompt_mark: int | None) -> None:
        self._start, self._stop = thinking.start_token_id, thinking.stop_token_id
        self._text = list(thinking.early_stop_token_ids)
        self._left = tokens
        self._forced = 0  # tokens of the text that are in
        self._is_thinking = prompt_mark == self._start

    @property
    def due(self) -> int | None:
        return self._text[self._forced] if self._is_thinking and not self._left else None

    def restrict(self, ruling: Ruling) -> None:
        ruling.forced = self.due

    def follow(self, token: int) -> None:
        if token == self.due:
            self._forced = (self._forced + 1) % len(self._text)
            self._is_thinking = self._forced > 0
        elif self._is_thinking and token != self._stop:
            self._left, self._forced = max(0, self._left - 1), 0
        else:
            self._is_thinking, self._forced = token == self._start, 0


class _Phase(Enum):
    UNDECIDED = auto()  # the first token may start the thinking
    THINKING = auto()
    ANSWERING = auto()


class AfterThinking(Constraint):
    """Shows another constraint only the answer, and lets the sequence not stop before that."""

    def __init__(
        self,
        inner: Constraint,
        thinking: Thinking,
        prompt_mark: int | None,
        budget: ThinkingBudget | None,
        stop_ids: Collection[int],
        vocab_size: int,
    ) -> None:
        self.field, self._inner, self._budget = inner.field, inner, budget
        self._start, self._stop = thinking.start_token_id, thinking.stop_token_id
        phases: dict[int | None, _Phase] = {
            self._start: _Phase.THINKING,
            self._stop: _Phase.ANSWERING,
        }
        self._phase = phases.get(prompt_mark, _Phase.UNDECIDED)
        self._starting = Mask.of([self._start], vocab_size)
        self._going_on = Mask.everything(vocab_size) - Mask.of(stop_ids, vocab_size)

    def restrict(self, ruling: Ruling) -> None:
        if self._phase is _Phase.THINKING:
            ruling.keep_only(self._going_on)
            return
        self._inner.restrict(answer := Ruling())
        assert answer.allowed
        if self._phase is _Phase.UNDECIDED:
            answer.allowed |= self._starting
        elif self._budget:  # which would take it for more thinking, and force its text in
            answer.allowed -= self._starting
        ruling.keep_only(answer.allowed)

    def follow(self, token: int) -> None:
        if self._phase is _Phase.THINKING:
            self._phase = _Phase.ANSWERING if token == self._stop else _Phase.THINKING
        elif self._phase is _Phase.UNDECIDED and token == self._start:
            self._phase = _Phase.THINKING
        elif not (self._budget and token == self._budget.due):  # its text goes on after the stop
            self._phase = _Phase.ANSWERING
            self._inner.follow(token)

    def save(self) -> Any:
        return self._phase, self._inner.save()

    def restore(self, saved: Any) -> None:
        self._phase, inner = saved
        self._inner.restore(inner)
