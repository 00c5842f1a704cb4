"""Traces a worker's steps. A profiler records the thread that starts it: here the main one."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile

import torch.profiler

from stepring.v1.executor_pb2 import RunRequest
from workers.errors import WorkerError
from workers.platform.ascend.trace import NpuTrace
from workers.platform.trace import TorchTrace


class Profiler:
    def __init__(self, folder: str, device: str) -> None:
        self._folder = folder
        self._device = device
        self._trace: TorchTrace | NpuTrace | None = None

    @property
    def is_on(self) -> bool:
        return self._trace is not None

    def start(self, name: str) -> None:
        self.discard()  # one that an earlier master left running
        if not self._folder:
            raise WorkerError("profiling is off on this node; start it with --profile-dir DIR")
        folder = Path(self._folder).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:
            raise _cannot_write(folder, error) from None
        if self._device == "npu":
            self._trace = NpuTrace(folder, name)
        else:
            self._trace = TorchTrace(folder, name, self._device)

    def stop(self) -> Path:
        trace, self._trace = self._trace, None
        if trace is None:
            raise WorkerError("its worker was replaced during the profile, and the trace is lost")
        trace.stop()
        try:
            return trace.save()
        except OSError as error:
            raise _cannot_write(Path(self._folder), error) from None

    def discard(self) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()

    def step(self, request: RunRequest) -> AbstractContextManager[object]:
        """Labels the work that is done within it."""
        return self.slice(_label(request)) if self._trace else nullcontext()

    def slice(self, label: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(label) if self._trace else nullcontext()


def _label(request: RunRequest) -> str:
    if request.HasField("cleanup"):
        return f"cleanup {request.id}"
    step = request.step
    rows, iterations = len(step.sequence_ids), step.iterations or 1
    tokens = sum(step.token_counts) or rows
    return f"step {request.id} (rows: {rows}, tokens: {tokens}, iterations: {iterations})"


def _cannot_write(folder: Path, error: OSError) -> WorkerError:
    return WorkerError(f"cannot write to --profile-dir {folder}: {error.strerror}")
