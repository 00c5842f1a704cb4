"""The blocks that may hold a NaN, recorded so that the rank's next worker still scrubs them."""

from collections.abc import Collection

import numpy as np

from stepring._shared.kept_names import KV
from workers.backends.vllm.blocks import RESERVED
from workers.store import Store

# A pass's outcome is read while the next but one is launched, at the latest. Each further stage
# of a pipeline adds one.
_UNREAD_PASSES = 3


class Taints:
    def __init__(self, store: Store, blocks: int, stages: int = 1) -> None:
        blocks += RESERVED  # whose ids are negative
        memory = store.segment(f"{KV}taints", 2 * blocks * np.int64().itemsize).memory
        # For each block: whether it is tainted, and the last pass that wrote it.
        self._flags, self._written_in = np.frombuffer(memory, np.int64).reshape(2, blocks)
        self._pass = int(self._written_in.max())
        self._flags |= self._written_in > max(0, self._pass - _UNREAD_PASSES - stages + 1)
        self.ids: set[int] = set(np.flatnonzero(self._flags).tolist())

    def begin_pass(self, block_ids: Collection[int]) -> None:
        self._pass += 1
        self.note_write(block_ids)

    def note_write(self, block_ids: Collection[int]) -> None:
        """Before it is queued."""
        self._written_in[list(block_ids)] = self._pass

    def add(self, block_ids: Collection[int]) -> None:
        self.ids.update(block_ids)
        self._flags[list(block_ids)] = 1

    def remove(self, block_id: int) -> None:
        self.ids.discard(block_id)
        self._flags[block_id] = 0
