"""What each kind of device offers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


class Mapping(ABC):
    @abstractmethod
    def tensor(self, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Flat, with a storage of its own, which starts at `offset`. Both count bytes."""

    def prepare_to_write(self, offset: int, size: int) -> None:  # noqa: B027
        """Says that these bytes will be written once, and then read in every pass."""

    def close(self) -> None:  # noqa: B027
        """No tensor of it may be used again."""


class Driver(ABC):
    """For the current device, on the thread that has selected it."""

    granularity = HUGE_PAGE  # divides every size
    is_zeroed = False  # what `create` gives

    @abstractmethod
    def create(self, size: int) -> int:
        """The memory lasts until the descriptor, its copies and its mappings are all closed."""

    @abstractmethod
    def map(self, fd: int, size: int) -> Mapping:
        """The whole of it."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
