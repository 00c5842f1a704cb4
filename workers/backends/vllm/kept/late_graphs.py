"""Lets a replacement serve before it has captured its graphs, and captures one ahead of each pass.

vLLM runs a batch without a graph if its dispatcher has no key for it. All ranks of a mesh run the
same passes, so they capture the same graph at the same time.
"""

from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from workers.backends.vllm.kept.patching import replaced
from workers.kept import KeptMemory
from workers.platform.graphs import PASSES_BEFORE_CAPTURE


class LateGraphs:
    def __init__(self, model_runner: Any, memory: KeptMemory) -> None:
        """Once the cache is made, and before the worker's warm-up, which then captures nothing."""
        self._runner, self._memory = model_runner, memory
        self._dispatcher = dispatcher = model_runner.cudagraph_dispatcher
        # Decode's come first, and in each kind the largest, whose pool the others share.
        kinds = reversed(dispatcher.get_capture_descs())
        self._waiting = deque((mode, batch) for mode, batches in kinds for batch in batches)
        self._passes = 0
        for keys in dispatcher.cudagraph_keys.values():
            keys.clear()

    def before_pass(self) -> None:
        self._passes += 1
        if self._waiting and self._passes > PASSES_BEFORE_CAPTURE:
            with self._memory.capturing():
                self._capture(*self._waiting.popleft())

    def _capture(self, mode: object, batch: object) -> None:
        runner, module = self._runner, torch.get_device_module(self._memory.device.type)
        module.synchronize()
        for table in runner.input_batch.block_table.block_tables:
            table.slot_mapping.gpu.fill_(PAD_SLOT_ID)  # the last pass's would be written again
        self._dispatcher.cudagraph_keys[mode].add(batch)
        with (
            replaced(self._dispatcher, "get_capture_descs", lambda: [(mode, [batch])]),
            replaced(runner, "_freeze_gc", nullcontext),  # it would thaw and scan the whole heap
            # By now other threads use the device too.
            replaced(module, "graph", partial(module.graph, capture_error_mode="thread_local")),
        ):
            runner.capture_model()
