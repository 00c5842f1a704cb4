"""Sets of tokens, as bits."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np


def mask_bytes(vocab_size: int) -> int:
    """Whole words of 32 bits, as llguidance writes them."""
    return -(-vocab_size // 32) * 4


@dataclass(frozen=True, slots=True, eq=False)
class Mask:
    """Token i is bit i % 8 of byte i // 8. The bits are never changed, so masks may share them."""

    bits: np.ndarray

    @staticmethod
    def of(token_ids: Collection[int], vocab_size: int) -> "Mask":
        flags = np.zeros(8 * mask_bytes(vocab_size), bool)
        flags[list(token_ids)] = True
        return Mask(np.packbits(flags, bitorder="little"))

    @staticmethod
    @cache
    def everything(vocab_size: int) -> "Mask":
        flags = np.arange(8 * mask_bytes(vocab_size)) < vocab_size
        return Mask(np.packbits(flags, bitorder="little"))

    @property
    def is_empty(self) -> bool:
        return not np.count_nonzero(self.bits)

    def __contains__(self, token: int) -> bool:
        return bool(self.bits[token >> 3] >> (token & 7) & 1)

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.bits & other.bits)

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(self.bits | other.bits)

    def __sub__(self, other: "Mask") -> "Mask":
        return Mask(self.bits & ~other.bits)
