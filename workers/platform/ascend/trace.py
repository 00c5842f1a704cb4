"""torch_npu's profiler, which also sees the NPU's kernels and HCCL."""

import glob
import importlib
import os
from pathlib import Path

from workers.errors import WorkerError

TRACE_FILE = "ASCEND_PROFILER_OUTPUT/trace_view.json"


class NpuTrace:
    """It makes a folder NAME_PID_TIME_ascend_pt, for the trace and for MindStudio's tables."""

    def __init__(self, folder: Path, name: str) -> None:
        profiler = importlib.import_module("torch_npu").profiler
        pattern = f"{glob.escape(name)}_{os.getpid()}_*_ascend_pt"
        earlier = set(folder.glob(pattern))
        self._profile = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder), worker_name=name),
            # Level 1 adds the collectives.
            experimental_config=profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1
            ),
        )
        self._profile.start()
        # torch_npu prints its errors and goes on, so only its files tell whether it worked.
        if not (made := set(folder.glob(pattern)) - earlier):
            raise WorkerError("torch_npu's profiler did not start; the daemon's log says why")
        self._folder = made.pop()

    def stop(self) -> None:
        """Also turns the raw data into the trace."""
        self._profile.stop()

    def save(self) -> Path:
        if not (path := self._folder / TRACE_FILE).is_file():
            raise WorkerError(
                f"torch_npu made no trace of the raw data in {self._folder}; the daemon's log "
                "says why"
            )
        return path
