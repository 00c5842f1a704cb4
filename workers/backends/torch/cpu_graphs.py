"""A pass on the cpu's kernels, with all layers in one call.

A small batch streams the weights in a few milliseconds, and would spend as long again in the
Python between its kernels.
"""

from copy import copy

from torch import Tensor

from workers import kernels
from workers.backends.torch.batch import Batch
from workers.backends.torch.kernel_batch import KernelBatch
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.model import Model

KEPT_TOKENS = 512  # the most in a pass. Beyond it, Python's share is small


class CpuGraph:
    """For a model whose layers call kernels alone: no collective, expert or adapter.

    It is captured at the first pass, and serves any mix of prompts, decodes and drafts.
    """

    def __init__(self, model: Model, cache: KvCache, max_length: int) -> None:
        self._model, self._cache, self._max_length = model, cache, max_length
        self._graph: kernels.Graph | None = None

    def run(self, batch: Batch) -> Tensor:
        """As `Model.run`, and good until the next call."""
        assert isinstance(batch, KernelBatch)
        model, tokens = self._model, len(batch.token_ids)
        if tokens > KEPT_TOKENS:
            return model.run(batch, self._cache)
        inputs = model.embed(batch), *model.cos_sin(batch)
        self._graph = self._graph or self._capture(batch, inputs)
        self._batch.copy_from(batch)
        for kept, new in zip(self._inputs, inputs, strict=True):
            kept[:tokens] = new
        self._graph.replay(tokens)
        return self._inputs[0][:tokens]

    def close(self) -> None:
        self._graph = None

    def _capture(self, batch: KernelBatch, inputs: tuple[Tensor, ...]) -> kernels.Graph:
        self._batch = copy(batch)
        self._batch.make_room(KEPT_TOKENS, self._max_length)
        self._inputs = [each.new_empty(KEPT_TOKENS, *each.shape[1:]) for each in inputs]
        hidden, cos, sin = self._inputs
        return kernels.Graph(
            lambda: self._model.run_layers(hidden, (cos, sin), self._batch, self._cache),
            KEPT_TOKENS,
        )
