"""The torch backend, with drafts that overflow."""

import math

import torch

from workers.backends.torch import TorchBackend


class SpoilingBackend(TorchBackend):
    """In every third pass with drafts, their NaN reaches all rows, as it can through a mask."""

    _drafted_passes = 0

    @torch.inference_mode()
    def sample(self, sequences):
        if self._drafts:
            if self._drafted_passes % 3 == 0:
                self._logits.fill_(math.nan)
            self._drafted_passes += 1
        return super().sample(sequences)
