"""The counts that are kept as things happen. All else is read when a scrape comes."""

from stepring._shared.histogram import Histogram

STEP_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
WAIT_BOUNDS = (1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 1)
RECOVERY_BOUNDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class RankTimes:
    __slots__ = ("steps", "waits")

    def __init__(self) -> None:
        self.steps = Histogram(STEP_BOUNDS)
        self.waits = Histogram(WAIT_BOUNDS)
