"""Transfers copy blocks on a device stream of their own, so that no chunk waits for a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workers.backends.base import Backend


class SideStream:
    """On the cpu nothing is ever queued, and there is no stream."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._device = backend, backend.spec.device
        self._compute_stream: Any = None
        self._copy_stream: Any = None

    def follow(self) -> None:
        """On the main thread, once the model runs: vLLM moves that thread to another stream."""
        if self._device != "cpu":
            module = torch.get_device_module(self._device)
            self._compute_stream = module.current_stream()
            if self._copy_stream is None:
                self._copy_stream = module.Stream()

    def wait_for_passes(self) -> None:
        """For all that the main thread has queued so far."""
        if self._compute_stream is not None:
            self._compute_stream.record_event().synchronize()

    def read_blocks(self, block_ids: list[int]) -> Tensor:
        """Gives them on the host."""
        with self._copying():
            return self._backend.read_blocks(block_ids).cpu()

    def write_blocks(self, block_ids: list[int], data: Tensor) -> None:
        """Returns once they are written, or the write would outlast a pull's fence."""
        with self._copying():
            self._backend.write_blocks(block_ids, data)

    def clear_tail(self, block: Tensor, tokens: int) -> bool:
        return self._backend.clear_tail(block, tokens)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """What this thread queues within it has finished when it ends."""
        if self._copy_stream is None:
            yield
            return
        with torch.get_device_module(self._device).stream(self._copy_stream):
            try:
                yield
            finally:
                self._copy_stream.synchronize()
