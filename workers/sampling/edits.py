"""Puts rulings into a copy of the logits, from which any kernel then draws as usual."""

import math

import numpy as np
import torch
from torch import Tensor

from workers.constraints.base import Ruling
from workers.constraints.masks import Mask
from workers.platform.tensors import upload

BYTES_PER_LOGIT = 13  # the chosen rows, their masks as numbers, and the sum


def joined_masks(rulings: list[Ruling], vocab_size: int) -> np.ndarray:
    everything = Mask.everything(vocab_size)
    return np.concatenate([(ruling.allowed or everything).bits for ruling in rulings])


class Editor:
    """No method waits for the device."""

    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        # What each byte of a mask adds to its eight logits. A lookup needs no shift, which is slow
        # on an NPU, and a sum keeps the NaN of a token that is ruled out.
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._addends = upload(np.where(bits, 0, -math.inf), device, np.float32)

    def edited(self, logits: Tensor, rulings: list[Ruling]) -> Tensor:
        """In float32, since a narrower type would round away the logits under a large bias."""
        masks = joined_masks(rulings, self._vocab_size)
        addends = self._addends.index_select(0, upload(masks, self._device, np.uint8).int())
        scores = addends.view(len(rulings), -1)
        if biases := [(row, each.bias) for row, each in enumerate(rulings) if each.bias]:
            places = np.concatenate([row * scores.shape[1] + ids for row, (ids, _) in biases])
            values = np.concatenate([values for _, (_, values) in biases])
            index = upload(places, self._device)
            addends.view(-1).index_add_(0, index, upload(values, self._device, np.float32))
        return scores[:, : self._vocab_size].add_(logits)
