"""Decode on the cpu's kernels, with all layers in one call.

A small batch streams the weights in a few milliseconds, and would spend as long again in the
Python between its kernels.
"""

from torch import Tensor

from workers import kernels
from workers.backends.torch.batch import KernelBatch
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.model import Model

MOST_ROWS = 32  # beyond it, Python's share is small
KEPT_TOKENS = MOST_ROWS * (MOST_ROWS + 1) // 2  # of all graphs together


class CpuReplays:
    """For a model whose layers call kernels alone: no collective, expert or adapter."""

    def __init__(self, model: Model, cache: KvCache) -> None:
        self._model, self._cache = model, cache
        self._by_rows: dict[int, _Recorded] = {}

    def run(self, batch: KernelBatch) -> Tensor:
        """The last layer's hidden states, which are good until the next call."""
        rows, blocks = batch.pages.tables.shape
        recorded = self._by_rows.get(rows)
        if recorded and blocks <= recorded.batch.pages.tables.shape[1]:
            recorded.batch.become(batch)
            recorded.hidden.copy_(self._model.embed(batch))
            for kept, new in zip(recorded.turns, self._model.turns(batch), strict=True):
                kept.copy_(new)
        else:
            recorded = self._by_rows[rows] = _Recorded(self._model, batch, self._cache)
        recorded.graph.replay()
        return recorded.hidden


class _Recorded:
    def __init__(self, model: Model, batch: KernelBatch, cache: KvCache) -> None:
        batch.make_room()
        self.batch, self.hidden, self.turns = batch, model.embed(batch), model.turns(batch)
        self.graph = kernels.Graph(lambda: model.run_layers(self.hidden, self.turns, batch, cache))
