"""The torch backend on the timed device, with the host code of a GPU's graphs."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.idle_device import TimedModel, record_event
from stepring.v1.executor_pb2 import KvInfo
from workers.backends.torch import TorchBackend, backend, graphs, self_test
from workers.backends.torch.paged import FlashAttention
from workers.sampling import pending


class DeviceGraphs:
    """The model is one launch already."""

    def __init__(self, device: Any, copies: int) -> None:
        self._captured: dict[int, Callable[[], Tensor]] = {}
        self.capture, self.close = self._captured.__setitem__, self._captured.clear

    def replay(self, key: int, lengths: list[int]) -> Tensor:
        return self._captured[key]()


class TimedBackend(TorchBackend):
    def load(self) -> KvInfo:
        pending.record_event = record_event
        backend.kernel_for = lambda spec: FlashAttention
        self_test.check_kernel = lambda kernel, has_window: None
        graphs.DeviceGraphs = DeviceGraphs
        with mock.patch("workers.kernels.supports", return_value=False):
            kv = super().load()
        model = TimedModel(self.config.hidden_size, self._attention.kv.dtype)
        self._model.run = lambda batch, cache: model(len(batch.token_ids))
        return kv
