"""Kernel launches on cuda or npu, captured once and then replayed on the same memory."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from stepring.v1.worker_pb2 import Spec
from workers.platform.ascend import graphs as npu

# A replacement first gets tokens flowing again, and then captures its graphs between passes.
PASSES_BEFORE_CAPTURE = 8


def copies_for(spec: Spec) -> int:
    """An NPU's graph gets its lengths from the host, which must not change them under a replay.

    With two that take turns, the pass that is being launched never has the running one's graph.
    """
    return 2 if spec.device == "npu" and spec.overlap else 1


class DeviceGraphs:
    """They share a pool: capture the largest first, and use an output before the next replay."""

    def __init__(self, device: torch.device, copies: int) -> None:
        self._copies = copies
        self._module, self._is_npu = torch.get_device_module(device.type), device.type == "npu"
        self._pool = None
        self._captured: defaultdict[int, deque[tuple[Any, torch.Tensor]]] = defaultdict(deque)

    def capture(self, key: int, compute: Callable[[], torch.Tensor]) -> None:
        """`compute` must have run before, since libraries set themselves up on first use."""
        module = self._module
        self._pool = self._pool or module.graph_pool_handle()
        capturing = npu.capturing if self._is_npu else module.graph
        for _ in range(self._copies):
            graph = module.NPUGraph() if self._is_npu else module.CUDAGraph()
            # A capture that fails leaves its own stream current. Other threads may use the device.
            with (
                module.stream(module.current_stream()),
                capturing(graph, pool=self._pool, capture_error_mode="thread_local"),
            ):
                output = compute()
            self._captured[key].append((graph, output))

    def replay(self, key: int, lengths: list[int]) -> torch.Tensor:
        """One earlier replay may still be running. `lengths` has each row's number of keys."""
        self._captured[key].rotate()
        graph, output = self._captured[key][0]
        if self._is_npu:
            npu.set_lengths(graph, lengths)
        graph.replay()
        return output

    def close(self) -> None:
        """Comes before closing the collectives, which would wait for graphs that hold them."""
        while self._captured:
            for graph, _ in self._captured.popitem()[1]:
                graph.reset()
