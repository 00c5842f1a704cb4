"""torch's profiler, for the cpu and cuda."""

from contextlib import suppress
from pathlib import Path

import torch.profiler

from workers.errors import WorkerError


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
