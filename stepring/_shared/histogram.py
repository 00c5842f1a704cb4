"""A histogram for the path of a step or a token."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString

Labels = Mapping[str, object]


class Histogram:
    """prometheus_client's own takes two locks for each value, which one event loop can spare."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def samples(self, labels: Labels) -> Iterator[tuple[str, Labels, float]]:
        """Each has the suffix of its name, its labels and its value."""
        bounds = [*map(floatToGoString, self.bounds), "+Inf"]
        for bound, count in zip(bounds, accumulate(self.counts), strict=True):
            yield "_bucket", {**labels, "le": bound}, count
        yield "_count", labels, sum(self.counts)
        yield "_sum", labels, self.sum
