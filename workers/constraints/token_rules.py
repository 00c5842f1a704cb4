"""The options that name tokens by their ids."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from workers.constraints.base import Bias, Constraint, Ruling
from workers.constraints.masks import Mask


class AllowedTokens(Constraint):
    field = "allowed_token_ids"

    def __init__(self, token_ids: Collection[int], vocab_size: int) -> None:
        self._mask = Mask.of(token_ids, vocab_size)

    def restrict(self, ruling: Ruling) -> None:
        ruling.keep_only(self._mask)


class BadWords(Constraint):
    field = "bad_words"

    def __init__(self, words: Iterable[Sequence[int]], vocab_size: int) -> None:
        endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in words:
            endings[tuple(start)].append(last)
        always = endings.pop((), [])
        self._usual = Mask.everything(vocab_size) - Mask.of(always, vocab_size) if always else None
        self._endings, self._vocab_size = dict(endings), vocab_size
        self._lengths = sorted({len(start) for start in endings})
        self._recent: tuple[int, ...] = ()

    def follow(self, token: int) -> None:
        if self._lengths:
            self._recent = (*self._recent, token)[-self._lengths[-1] :]

    def restrict(self, ruling: Ruling) -> None:
        if self._usual:
            ruling.keep_only(self._usual)
        starts = (self._recent[-length:] for length in self._lengths)
        if banned := [last for start in starts for last in self._endings.get(start, ())]:
            ruling.keep_only(Mask.everything(self._vocab_size) - Mask.of(banned, self._vocab_size))


class MinTokens(Constraint):
    """It gives way to the others, and so must rule after them."""

    field = "min_tokens"

    def __init__(self, count: int, stop_ids: Collection[int], vocab_size: int) -> None:
        self._left = count
        self._others = Mask.everything(vocab_size) - Mask.of(stop_ids, vocab_size)

    def follow(self, token: int) -> None:
        self._left -= 1

    def restrict(self, ruling: Ruling) -> None:
        if self._left > 0:
            rest = self._others if ruling.allowed is None else ruling.allowed & self._others
            if not rest.is_empty:
                ruling.allowed = rest


class LogitBias(Constraint):
    field = "logit_bias"

    def __init__(self, bias: Mapping[int, float]) -> None:
        token_ids, values = zip(*bias.items(), strict=True)
        self._bias = Bias(np.array(token_ids, np.int64), np.array(values, np.float32))

    def restrict(self, ruling: Ruling) -> None:
        ruling.bias = self._bias
