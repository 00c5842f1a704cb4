"""How many draft tokens a pass should verify: those that raise its tokens per unit of time."""

import json
import math
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import Self

from stepring.v1.worker_pb2 import Spec
from workers import kernels

_LEAST_GAIN = 1.03  # the curve is an estimate
_BEST_CHANCE = 0.7  # where drafts must be surer than this to pay, none is looked for
_USUAL_WIDTH = 4096


@dataclass(frozen=True, slots=True)
class Costs:
    """Of a pass, in units of reading the weights once."""

    knee: float  # tokens whose arithmetic takes as long as that
    per_token: float  # for the sampler and further experts, which hide behind nothing
    per_pass: float  # for any draft at all: the host's work, and the overlap that is lost
    width: int  # of the model. Attention to four times as many keys is as much arithmetic again

    @classmethod
    def of(cls, spec: Spec) -> Self:
        config, is_sparse = json.loads(spec.model_config or "{}"), has_experts(spec)
        per_pass = 0.2 if spec.overlap else 0.02
        width = config.get("hidden_size") or _USUAL_WIDTH
        if spec.device == "cpu":
            return cls(_cpu_knee(spec), 0.4 if is_sparse else 0.025, per_pass, width)
        return cls(128, 0.02 if is_sparse else 0.002, per_pass, width)

    def with_context(self, keys: float) -> Self:
        """Where a token attends to that many."""
        return replace(self, per_token=self.per_token + keys / (4 * self.width * self.knee))

    def of_pass(self, tokens: int) -> float:
        return math.hypot(1, tokens / self.knee) + self.per_token * tokens

    def least_chance(self, tokens: int) -> float:
        """What a draft token needs to pay for itself in a pass of that many."""
        cost = self.of_pass(tokens)
        return (self.of_pass(tokens + 1) - cost) * tokens / cost

    def may_pay(self, tokens: int) -> bool:
        return self.least_chance(tokens) < _BEST_CHANCE

    def choose(
        self, chances: list[list[float]], tokens: int, most: int, token_cost: float
    ) -> list[int]:
        """How much of each draft to add to a pass of `tokens`, and at most `most` in all.

        `chances` and `token_cost` are a Drafter's.
        """
        least = self.least_chance(tokens)
        candidates = sorted(
            (-chance, depth, index)
            for index, each in enumerate(chances)
            if each and each[0] > least
            for depth, chance in enumerate(accumulate(each, mul), 1)
            if chance > least
        )[:most]
        best, taken = _LEAST_GAIN * tokens / self.of_pass(tokens), 0
        expected, deepest = float(tokens), 0
        for count, (negated, depth, _) in enumerate(candidates, 1):
            expected, deepest = expected - negated, max(deepest, depth)
            cost = self.of_pass(tokens + count) + self.per_pass
            cost += deepest * token_cost * self.of_pass(tokens)
            if expected / cost > best:
                best, taken = expected / cost, count
        counts = [0] * len(chances)
        for _, depth, index in candidates[:taken]:
            counts[index] = depth
        return counts


def has_experts(spec: Spec) -> bool:
    return bool(json.loads(spec.model_config or "{}").get("num_experts_per_tok"))


def _cpu_knee(spec: Spec) -> float:
    """Only a rank that is alone may go by its own processor."""
    if spec.backend != "torch" or spec.tp * spec.cp > 1:
        return 10
    if kernels.launch.isa == "AMX" and spec.dtype == "bfloat16":
        return 20
    return 4.5 if kernels.launch.isa in (None, "AVX2") else 10
