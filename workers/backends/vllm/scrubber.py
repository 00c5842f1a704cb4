"""Keeps the NaN that a failed row leaves in its blocks from their next owner.

vLLM's kernels read the slots past a sequence's end and weigh them with 0, which does not stop a
NaN. A block is zeroed only as a row writes its first slot, which voids the rest anyway. So that is
safe before the last pass's outcome is known, and the ranks need not agree on it.
"""

import torch
from torch import Tensor

from workers.backends.vllm.blocks import KvBlocks
from workers.backends.vllm.kept.taints import Taints
from workers.platform.tensors import upload
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import DEAD_END, NOT_FINITE, Row, Sequence

_CHUNK_BYTES = 32 << 20  # bounds the temporaries on the device


class Scrubber:
    def __init__(
        self, blocks: KvBlocks, block_size: int, device: torch.device, taints: Taints
    ) -> None:
        self._blocks, self._block_size, self._device = blocks, block_size, device
        self._taints = taints
        # The last pass, and what it and the moves behind it have written.
        self._unread: tuple[list[Sequence], Pending] | None = None
        self._doubtful: set[int] = set()
        self._moved: set[int] = set()
        # Of the pass that is being launched.
        self._writing: set[int] = set()
        self._zeroed: dict[int, Sequence] = {}

    def before_forward(self, rows: list[Row], feedback: Feedback | None) -> None:
        size, self._writing, self._zeroed = self._block_size, set(), {}
        offset, offsets = 0, []
        for row in rows:
            start, table = row.sequence.computed, row.sequence.block_ids
            end = (start + row.count - 1) // size + 1
            self._writing.update(table[start // size : end])
            for id_ in table[-(-start // size) : end]:
                if id_ in self._taints.ids or id_ in self._doubtful or id_ in self._moved:
                    self._zeroed[id_] = row.sequence
                    offsets.append(offset)
            offset += row.count
        self._taints.begin_pass(self._writing)
        if offsets:
            writes = torch.ones(offset, dtype=torch.int32, device=self._device)
            if feedback:  # a row that it stops leaves its blocks as they are
                feedback.mask_stopped_slots(writes, feedback.offsets, 0)
            self._zero(list(self._zeroed), writes.index_select(0, upload(offsets, self._device)))

    def after_sample(self, sequences: list[Sequence], pending: Pending) -> None:
        """`sequences` has the owner of each token. The pass before has been read by now."""
        moved, self._moved = self._moved, set()
        earlier, tokens = (
            (self._unread[0], self._unread[1].token_ids()) if self._unread else ([], [])
        )
        if self._zeroed or NOT_FINITE in tokens:
            drawn = dict(zip(earlier, tokens, strict=True))
            for id_, owner in self._zeroed.items():
                if (token := drawn.get(owner)) not in owner.stop_ids and token != DEAD_END:
                    self._taints.remove(id_)
            for sequence, token in zip(earlier, tokens, strict=True):
                if token == NOT_FINITE:
                    self._taints.add([*sequence.block_ids, *moved])
        self._unread, self._doubtful = (sequences, pending), self._writing

    def on_moved(self, block_ids: list[int]) -> None:
        """On any thread. They may be copies of what the last pass wrote."""
        self._moved.update(block_ids)
        self._taints.note_write(block_ids)

    def _zero(self, block_ids: list[int], wanted: Tensor) -> None:
        each = max(1, _CHUNK_BYTES // self._blocks.block_bytes)
        for start in range(0, len(block_ids), each):
            some, mask = block_ids[start : start + each], wanted[start : start + each, None] > 0
            self._blocks.write(some, self._blocks.read(some).masked_fill_(mask, 0))
