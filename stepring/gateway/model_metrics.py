"""The times and tokens of a model's requests, in the buckets that vLLM has for them."""

from collections import Counter
from itertools import count, takewhile
from time import monotonic

from stepring._shared.histogram import Histogram

FIRST_TOKEN_BOUNDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
NEXT_TOKEN_BOUNDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
REQUEST_BOUNDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50),
    *(60, 120, 240, 480, 960, 1920, 7680),
)
ENDINGS = ("stop", "length", "abort", "error")


class ModelMetrics:
    """As in vLLM, each choice counts as a request, and an adapter's count as its model's."""

    def __init__(self, max_model_len: int) -> None:
        steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
        lengths = tuple(takewhile(lambda bound: bound <= max_model_len, steps))
        self.open_choices = self.prompt_tokens = self.generated_tokens = 0
        self.endings = Counter(dict.fromkeys(ENDINGS, 0))
        self.first_token = Histogram(FIRST_TOKEN_BOUNDS)
        self.next_token = Histogram(NEXT_TOKEN_BOUNDS)
        self.mean_next_token = Histogram(NEXT_TOKEN_BOUNDS)
        self.decoding = Histogram(REQUEST_BOUNDS)
        self.whole = Histogram(REQUEST_BOUNDS)
        self.prompt_lengths = Histogram(lengths)
        self.answer_lengths = Histogram(lengths)


class ChoiceMeter:
    """Times one choice, from when its request arrived."""

    __slots__ = ("_arrived", "_last", "_model", "ending", "first", "prompt_tokens", "tokens")

    def __init__(self, model: ModelMetrics, arrived: float, prompt_tokens: int) -> None:
        self.tokens = 0
        self.ending = ""
        self.first = self._last = 0.0
        self._model = model
        self._arrived = arrived
        self.prompt_tokens = prompt_tokens

    def begin(self) -> None:
        self.first = monotonic()
        self._model.first_token.observe(self.first - self._arrived)
        self._model.prompt_tokens += self.prompt_tokens

    def add(self, tokens: int) -> None:
        """For each output, the first included."""
        now, model = monotonic(), self._model
        if self._last:
            model.next_token.observe(now - self._last)
        self._last = now
        self.tokens += tokens
        model.generated_tokens += tokens

    def finish(self, reason: str) -> None:
        model, last = self._model, self._last or self.first
        self.cut_off("length" if reason == "length" else "stop")
        model.whole.observe(last - self._arrived)
        model.decoding.observe(last - self.first)
        between = (last - self.first) / (self.tokens - 1) if self.tokens > 1 else 0  # as in vLLM
        model.mean_next_token.observe(between)
        model.prompt_lengths.observe(self.prompt_tokens)
        model.answer_lengths.observe(self.tokens)

    def cut_off(self, ending: str) -> None:
        """Unless it has ended already."""
        if not self.ending:
            self.ending = ending
            self._model.endings[ending] += 1
