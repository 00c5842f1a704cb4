"""A forward pass's results on their way from the device to the host."""

from typing import Any

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import Logprobs
from workers.sampling.sampler import Draw
from workers.sequence import Sampled


def record_event(device: torch.device) -> Any:
    """It fires when all that this thread has queued is done. None where nothing is ever queued."""
    if device.type == "cpu":
        return None
    event = torch.get_device_module(device.type).Event()
    event.record()
    return event


class Pending:
    """Stands for all work that is queued so far. Making one does not wait."""

    def __init__(
        self, device: torch.device, tokens: Tensor | None = None, draw: Draw | None = None
    ) -> None:
        """`draw` has the logprobs that go with `tokens`, on a rank that reports them."""
        self.tokens = tokens  # on the device, where the next pass reads them
        self._draw = draw
        tensors = [] if tokens is None else [tokens, *(draw.columns if draw else ())]
        self._on_host = list(map(download, tensors))
        self._event = record_event(device)

    @property
    def is_done(self) -> bool:
        """Whether `wait` is known to return at once."""
        return self._event is None

    def wait(self) -> None:
        """For this pass alone, and not for one that was queued behind it."""
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None

    def token_ids(self) -> list[int]:
        self.wait()
        return self._on_host[0].tolist() if self._on_host else []

    def logprobs(self) -> dict[int, Logprobs]:
        """By the place of their token."""
        self.wait()
        if not (self._draw and self._draw.asking):
            return {}
        return self._draw.logprobs([column.tolist() for column in self._on_host[1:]])

    def result(self) -> Sampled:
        entries = self.logprobs().values()
        return Sampled(self.token_ids(), {entry.sequence_id: entry for entry in entries})


def download(tensor: Tensor) -> Tensor:
    """Queues a copy to the host, which is good once a later Pending is."""
    if tensor.device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)
