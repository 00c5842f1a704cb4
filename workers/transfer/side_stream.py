"""Transfers copy blocks on a device stream of their own, so that no chunk waits for a pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


class SideStream:
    """On the cpu nothing is ever queued, and this does nothing."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._passes: Any = None
        self._own: Any = None

    def follow(self) -> None:
        """On the main thread, once the model runs: vLLM moves that thread to another stream."""
        if self._device != "cpu":
            module = torch.get_device_module(self._device)
            self._passes = module.current_stream()
            if self._own is None:
                self._own = module.Stream()

    def mark(self) -> Callable[[], None]:
        """Gives a wait for all that the main thread has queued so far."""
        if self._passes is None:
            return lambda: None
        wait: Callable[[], None] = self._passes.record_event().synchronize
        return wait

    @contextmanager
    def copying(self) -> Iterator[None]:
        """What this thread queues within it has finished when it ends."""
        if self._own is None:
            yield
            return
        with torch.get_device_module(self._device).stream(self._own):
            try:
                yield
            finally:
                self._own.synchronize()
