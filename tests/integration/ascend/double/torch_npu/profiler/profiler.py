"""Records the host with torch's profiler, into the folders that the real one makes."""

import os
import time
from pathlib import Path

import torch.profiler


def tensorboard_trace_handler(dir_name, worker_name):
    return Path(dir_name, worker_name)


class profile:
    def __init__(self, *, activities, on_trace_ready, experimental_config):
        self._stem = on_trace_ready
        self._host = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def start(self):
        self._folder = Path(f"{self._stem}_{os.getpid()}_{time.time_ns()}_ascend_pt")
        self._folder.mkdir()
        self._host.start()

    def stop(self):
        self._host.stop()
        (output := self._folder / "ASCEND_PROFILER_OUTPUT").mkdir()
        self._host.export_chrome_trace(str(output / "trace_view.json"))
