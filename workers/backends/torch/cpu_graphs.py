"""Decode on the cpu's kernels, with all layers in one call.

A small batch streams the weights in a few milliseconds, and would spend as long again in the
Python between its kernels.
"""

from torch import Tensor

from workers import kernels
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import KernelBatch
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.model import Model
from workers.sampling.feedback import Feedback
from workers.sequence import Row

MOST_ROWS = 32  # beyond it, Python's share is small
KEPT_TOKENS = MOST_ROWS * (MOST_ROWS + 1) // 2  # of all graphs together


class CpuDecodeGraphs:
    """For a model whose layers call kernels alone: no collective, expert or adapter."""

    def __init__(self, model: Model, cache: KvCache, attention: Attention) -> None:
        self._model, self._cache, self._attention = model, cache, attention
        self._by_rows: dict[int, _CapturedGraph] = {}

    def run(self, rows: list[Row], feedback: Feedback | None) -> Tensor | None:
        """The last layer's hidden states, good until the next call. None for too many rows."""
        if len(rows) > MOST_ROWS:
            return None
        batch = KernelBatch(rows, self._attention, set()).apply_feedback(
            feedback, self._cache.spare_block
        )
        captured, blocks = self._by_rows.get(len(rows)), batch.pages.tables.shape[1]
        if captured and blocks <= captured.batch.pages.tables.shape[1]:
            captured.batch.copy_from(batch)
            captured.hidden.copy_(self._model.embed(batch))
            for kept, new in zip(captured.cos_sin, self._model.cos_sin(batch), strict=True):
                kept.copy_(new)
        else:
            captured = self._by_rows[len(rows)] = _CapturedGraph(self._model, batch, self._cache)
        captured.graph.replay()
        return captured.hidden

    def close(self) -> None:
        self._by_rows.clear()


class _CapturedGraph:
    def __init__(self, model: Model, batch: KernelBatch, cache: KvCache) -> None:
        batch.grow_tables()
        self.batch, self.hidden, self.cos_sin = batch, model.embed(batch), model.cos_sin(batch)
        self.graph = kernels.Graph(
            lambda: model.run_layers(self.hidden, self.cos_sin, batch, cache)
        )
