"""Decode on cuda and npu, replayed from graphs that are captured at the start, or soon after."""

import math
from functools import partial

from torch import Tensor

from stepring.v1.worker_pb2 import Spec
from workers.backends.torch import self_test
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.model import Model
from workers.backends.torch.paged import PagedBatch, PagedKernel
from workers.platform.graphs import DeviceGraphs, copies_for
from workers.sampling.feedback import Feedback
from workers.sequence import Row, dummy_row

# Few, since each takes a while to capture, and an NPU has streams for only so many.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
GRAPH_BYTES = 32 << 20  # an allowance for each one's launches and workspaces


def graph_sizes(most_rows: int) -> list[int]:
    return sorted({min(size, most_rows) for size in _SIZES})


class DecodeGraphs:
    """A graph for each size holds the embedding and all layers. Smaller batches are padded."""

    def __init__(
        self, model: Model, cache: KvCache, kernel: PagedKernel, sizes: list[int], spec: Spec
    ) -> None:
        self._model, self._cache, self._kernel = model, cache, kernel
        blocks = math.ceil(spec.max_model_len / kernel.attention.kv.block_size)
        self.batches = {
            size: PagedBatch(kernel, size, blocks, cache.spare_block)
            for size in sizes
            if kernel.takes([], size, cache.spare_block)
        }
        self.uncaptured = list(self.batches)
        self._copies = copies_for(spec)
        self._graphs = DeviceGraphs(kernel.attention.device, self._copies)
        self._probes: list[Row] = []
        self._expected: dict[int, Tensor] = {}

    def run(self, rows: list[Row], feedback: Feedback | None) -> Tensor | None:
        """The last layer's hidden states, good until the next call. None without a graph."""
        size = next((size for size in self.batches if size >= len(rows)), 0)
        if not size or size in self.uncaptured or any(row.draft for row in rows):
            return None
        if not self._kernel.takes(rows, size, self._cache.spare_block):
            return None
        batch = self.batches[size].fill(rows).apply_feedback(feedback, self._cache.spare_block)
        return batch.sampling_rows(self._graphs.replay(size, batch.metadata.host_lengths))

    def capture_next(self) -> None:
        """In place of the warm-up. It writes only the spare block."""
        self._model.run(self.batches[self.uncaptured[-1]].fill([]), self._cache)
        self._capture_largest()

    def close(self) -> None:
        self._graphs.close()

    # The warm-up, in order. It writes only the spare block.

    def warm_up(self, vocab_size: int) -> None:
        """Runs each size without a graph."""
        block_size, spare = self._kernel.attention.kv.block_size, self._cache.spare_block
        # Each has a slot of its own, and the first is left to the padding.
        length = min(block_size, max(self.batches, default=0) + 1)
        token_ids = [position % vocab_size for position in range(length)]
        self._probes = [dummy_row(token_ids[: n + 1], [spare]) for n in range(1, length)]
        for size in self.batches:
            self._expected[size] = self._model.run(self._probe(size), self._cache)

    def capture(self) -> None:
        while self.uncaptured:
            self._capture_largest()

    def compare(self) -> None:
        errors = []
        for size in self.batches:  # to the end, or peers would wait in a graph's collectives
            expected = self._expected.pop(size)
            for _ in range(self._copies):
                found = self._graphs.replay(size, self._probe(size).metadata.host_lengths)
                errors.append(self_test.error(found, expected))
        self_test.require_small(errors, "a replay differs from the same pass without a graph")

    def _capture_largest(self) -> None:
        # On other inputs than the probes, so that a graph which holds on to them shows.
        batch = self.batches[size := self.uncaptured.pop()].fill([])
        self._graphs.capture(size, partial(self._model.run, batch, self._cache))

    def _probe(self, size: int) -> PagedBatch:
        self._cache.clear_spare()
        return self.batches[size].fill(self._probes[:size])
