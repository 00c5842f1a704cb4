"""Gives each sequence a state of its own, from its first row until it is released.

Nothing is ever taken back: a row that runs past its stop, fails or is broken off spoils only a
state that no row reads again, and whose next owner finds it zeroed.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from workers.backends.vllm.blocks import RESERVED
from workers.errors import WorkerError
from workers.sequence import Row

_GROUP = 1  # among vLLM's block tables


class States:
    def __init__(self, model_runner: Any, layer_names: list[str]) -> None:
        modules = model_runner.compilation_config.static_forward_context
        self._runner = model_runner
        self._tensors = [tensor for name in layer_names for tensor in modules[name].kv_cache]
        self._free = list(reversed(range(RESERVED, len(self._tensors[0]))))
        self._table = model_runner.input_batch.block_table[_GROUP].block_table.np
        self._hidden: np.ndarray | None = None
        self.slots: dict[int, int] = {}  # by sequence id
        self._has_first_row = False  # in the pass that is being launched
        self._dispatch = model_runner._determine_batch_execution_and_padding
        model_runner._determine_batch_execution_and_padding = self._choose_graph

    @torch.inference_mode()  # in which vLLM may have made the tensors
    def before_forward(self, rows: list[Row]) -> None:
        if self._hidden is not None:
            with self._runner.synchronize_input_prep():
                self._table[:, 0], self._hidden = self._hidden, None
        taken = []
        for row in rows:
            if (sequence := row.sequence).id not in self.slots:
                if sequence.computed:
                    raise WorkerError(f"sequence {sequence.id} has computed tokens but no state")
                self.slots[sequence.id] = slot = self._free.pop()
                taken.append(slot)
        self._has_first_row = bool(taken)
        if taken:  # vLLM takes a first row of one token for a decode, which reads the state
            torch._foreach_zero_([tensor[slot] for tensor in self._tensors for slot in taken])

    def before_dummy(self) -> None:
        """vLLM expects an empty table then, and a graph would advance the states in it."""
        if self._hidden is None:
            with self._runner.synchronize_input_prep():
                self._hidden = self._table[:, 0].copy()
                self._table[:, 0] = 0

    def release(self, sequence_ids: Iterable[int]) -> None:
        self._free += [self.slots.pop(id_) for id_ in sequence_ids if id_ in self.slots]

    def _choose_graph(self, *arguments: Any, **options: Any) -> Any:
        """For a first row of one token, vllm-ascend would replay a decode's graph on old slots."""
        if self._has_first_row:
            options.setdefault("force_uniform_decode", False)
        return self._dispatch(*arguments, **options)
