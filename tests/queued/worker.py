"""Puts the doubled GPU into a fork server, for all its workers and their threads."""

import functools
import os
import threading
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import torch

from tests.queued.gpu import LULL, doubled_gpu

_for_good = ExitStack()


@functools.cache
def install():
    gpu = _for_good.enter_context(doubled_gpu(lull=float(os.environ.get("QUEUED_LULL", LULL))))
    gpu.events = deque(maxlen=0)
    torch.backends.cuda.is_built = torch.cuda.is_available = lambda: True
    torch.cuda.is_initialized = lambda: any(queue.is_started for queue in gpu.queues)
    if path := os.environ.get("QUEUED_JOURNAL"):
        gpu.report = functools.partial(_append, Path(path))
    start = threading.Thread.start

    def start_with_the_device(thread):
        run = thread.run

        def run_with_the_device():
            with gpu:
                run()

        thread.run = run_with_the_device
        start(thread)

    threading.Thread.start = start_with_the_device
    return gpu


def _append(path, line):
    with path.open("a") as journal:
        journal.write(f"{os.getpid()} {line}\n")
