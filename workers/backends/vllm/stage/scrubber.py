"""The scrubber of a stage, which must not wait for the passes that are in the later ones.

Nor need it: the engine has waited for a pass before it lets anyone else have a block that it wrote.
"""

from collections import deque

import torch

from workers.backends.vllm.blocks import KvBlocks
from workers.backends.vllm.kept.taints import Taints
from workers.backends.vllm.scrubber import Scrubber
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import NOT_FINITE, Row, Sequence


class StageScrubber(Scrubber):
    def __init__(
        self, blocks: KvBlocks, block_size: int, device: torch.device, taints: Taints
    ) -> None:
        super().__init__(blocks, block_size, device, taints)
        self._passes: deque[tuple[list[Sequence], Pending]] = deque()  # as many as the engine has

    def before_forward(self, rows: list[Row], feedback: Feedback | None) -> None:
        moved, self._moved = self._moved, set()
        while self._passes and self._passes[0][1].is_done:
            sequences, pending = self._passes.popleft()
            for sequence, token in zip(sequences, pending.token_ids(), strict=True):
                if token == NOT_FINITE:
                    self._taints.add([*sequence.block_ids, *moved])
        super().before_forward(rows, feedback)
        for block_id in self._zeroed:
            self._taints.remove(block_id)

    def after_sample(self, sequences: list[Sequence], pending: Pending) -> None:
        self._passes.append((sequences, pending))
