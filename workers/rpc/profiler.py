"""Traces a worker's steps. A profiler records the thread that starts it: here the main one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile

import torch.profiler

from stepring.v1.executor_pb2 import RunRequest, RunResponse
from workers.errors import WorkerError
from workers.platform.ascend.trace import NpuTrace


class TorchTrace:
    def __init__(self, folder: Path, name: str, device: str) -> None:
        self._folder, self._name = folder, name
        kinds = torch.profiler.ProfilerActivity
        self._profile = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if device == "cuda" else [kinds.CPU]
        )
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()

    def save(self) -> Path:
        path = self._claim_path()
        self._profile.export_chrome_trace(str(path))
        # torch only logs a write that failed. The name is the last thing that it writes.
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 8192))
            if b'"traceName"' in file.read():
                return path
        path.unlink()
        Path(f"{path}.tmp").unlink(missing_ok=True)
        raise WorkerError(f"torch could not write all of {path}; is the disk full?")

    def _claim_path(self) -> Path:
        """Instances may share a folder, and two profiles a second."""
        path, count = self._folder / f"{self._name}.json", 1
        while True:
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path
            count += 1
            path = self._folder / f"{self._name}-{count}.json"


class Profiler:
    def __init__(self, folder: str, device: str) -> None:
        self._folder = folder
        self._device = device
        self._trace: TorchTrace | NpuTrace | None = None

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

    def run(self, run: Callable[[RunRequest], RunResponse], request: RunRequest) -> RunResponse:
        """Like `step`, but next to free while the profiler is off."""
        if self._trace is None:
            return run(request)
        with self.step(request):
            return run(request)


def _label(request: RunRequest) -> str:
    if request.HasField("cleanup"):
        return f"cleanup {request.id}"
    step = request.step
    rows, iterations = len(step.sequence_ids), step.iterations or 1
    tokens = sum(step.token_counts) or rows
    return f"step {request.id} (rows: {rows}, tokens: {tokens}, iterations: {iterations})"


def _cannot_write(folder: Path, error: OSError) -> WorkerError:
    return WorkerError(f"cannot write to --profile-dir {folder}: {error.strerror}")
