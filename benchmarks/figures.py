"""What a benchmark gives: figures, each a median with its spread and its target."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Runs = Sequence[float]


def rounds(usual: int) -> int:
    """BENCH_ROUNDS lowers it, for a run that only shows that the benchmarks work."""
    return min(usual, int(os.environ.get("BENCH_ROUNDS") or usual))


@dataclass(frozen=True)
class Figure:
    measure: str
    value: float
    low: float
    high: float
    unit: str  # of the runs: a ratio itself has none
    runs: dict[str, list[float]]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_ratio(self) -> bool:
        return len(self.runs) == 2

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return bool(self.value >= self.at_least)
        return None if self.at_most is None else bool(self.value <= self.at_most)


def amount(measure: str, runs: Runs, unit: str, **target: float | None) -> Figure:
    value = statistics.median(runs)
    return Figure(measure, value, min(runs), max(runs), unit, {measure: list(runs)}, **target)


def ratio(
    measure: str, over: tuple[str, Runs], under: tuple[str, Runs], unit: str, **target: float | None
) -> Figure:
    """Of two medians. The spread is over the rounds, or over all pairs if the counts differ."""
    (_, above), (_, below) = over, under
    if len(above) == len(below):
        each = [a / b for a, b in zip(above, below, strict=True)]
    else:
        each = [a / b for a in above for b in below]
    value = statistics.median(above) / statistics.median(below)
    runs = {name: list(values) for name, values in (over, under)}
    return Figure(measure, value, min(each), max(each), unit, runs, **target)
