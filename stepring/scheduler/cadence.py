"""How many passes go into a decode step, and how many steps are kept in flight."""

from stepring.v1 import executor_pb2 as pb

# A longer step leaves time to plan, send and launch the next. A third would only delay prompts.
SHORT_STEP_NS = 20_000_000


class Cadence:
    def __init__(self, info: pb.Info, iterations: int, stream_interval: float) -> None:
        self.depth = 2  # the steps in flight that keep the device busy
        self._overlaps = info.overlap
        self._most = info.limits.max_iterations
        self.iterations = self._least = min(iterations, self._most)
        # A step's iterations would each have all the stages of a pipeline to themselves.
        self._stream_interval = 0 if info.parallel.pp > 1 else stream_interval

    def observe(self, result: pb.StepResult, iterations: int) -> None:
        """Takes as many iterations as fit in the stream interval, if they are as quick as these."""
        self.depth = 3 if self._overlaps and result.run_ns < SHORT_STEP_NS else 2
        if self._stream_interval:
            passes = min(iterations, max(result.token_counts, default=0))
            fitting = self._stream_interval * passes / (result.run_ns / 1e9) if result.run_ns else 0
            self.iterations = int(min(max(self._least, fitting), self._most))
