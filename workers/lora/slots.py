"""What a backend provides in order to take adapters."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, TypeVar

from workers.lora.files import AdapterWeights, ModuleShape

Weights = TypeVar("Weights")


class LoraSlots(ABC, Generic[Weights]):
    """A forward pass finds each row's weights in `Sequence.adapter`."""

    # Those that an adapter may change, under transformers' names.
    modules: Mapping[str, ModuleShape]

    @abstractmethod
    def prepare(self, adapter: AdapterWeights) -> Weights:
        """The slow part of a load. It runs beside the steps, and changes nothing that they use."""

    @abstractmethod
    def add(self, weights: Weights) -> None:
        """Between two steps, while fewer than `Spec.max_loras` are loaded."""

    @abstractmethod
    def remove(self, weights: Weights) -> None:
        """Between two steps. No later row uses them."""
