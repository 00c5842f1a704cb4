"""A forward pass's results on their way from the device to the host."""

from typing import Any

import torch
from torch import Tensor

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
        self._on_host = tensors if device.type == "cpu" else list(map(_download, tensors))
        self._event = record_event(device)

    def wait(self) -> None:
        """For this pass alone, and not for one that was queued behind it."""
        if (event := self._event) is not None:
            event.synchronize()
            self._event = None

    def token_ids(self) -> list[int]:
        self.wait()
        return self._on_host[0].tolist() if self._on_host else []

    def result(self) -> Sampled:
        self.wait()
        if not self._on_host:
            return Sampled([])
        token_ids, *columns = (tensor.tolist() for tensor in self._on_host)
        return Sampled(token_ids, self._draw.logprobs(columns) if self._draw else {})


def _download(tensor: Tensor) -> Tensor:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)
