"""A device that is only a clock: a pass takes its time behind the last one, and no CPU.

It has the order and the events of a stream. Unlike the double in tests/queued it intercepts no
operator, so the host's code runs at its own speed.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

PASS_SECONDS = 0.010
LOG_VARIABLE = "IDLE_DEVICE_LOG"


class Device:
    def __init__(self) -> None:
        self.busy_until = 0.0
        self._log: int | None = None

    def launch_pass(self, tokens: int) -> None:
        start = max(time.monotonic(), self.busy_until)
        self.busy_until = start + PASS_SECONDS
        if self._log is None:
            self._log = os.open(os.environ[LOG_VARIABLE], os.O_WRONLY | os.O_APPEND)
        os.write(self._log, b"%.7f %d\n" % (start, tokens))


DEVICE = Device()


class Event:
    _fires = 0.0

    def record(self) -> None:
        self._fires = DEVICE.busy_until

    def synchronize(self) -> None:
        if (left := self._fires - time.monotonic()) > 0:
            time.sleep(left)


def record_event(device: Any = None) -> Event:
    event = Event()
    event.record()
    return event


class TimedModel:
    """Takes the place of a model's layers."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        self._hidden = torch.ones(1 << 14, width, dtype=dtype)

    def __call__(self, tokens: int) -> torch.Tensor:
        DEVICE.launch_pass(tokens)
        return self._hidden[:tokens]


def take_passes(log: Path) -> np.ndarray:
    """The start and the tokens of each pass since the last call."""
    passes = np.loadtxt(log, ndmin=2)
    log.write_bytes(b"")
    return passes
