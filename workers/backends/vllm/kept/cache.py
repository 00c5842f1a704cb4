"""Has vLLM's model runner make its KV cache in kept memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from workers.backends.vllm.kept.patching import replaced
from workers.kept import KeptMemory
from workers.kept.weights import ALIGNMENT
from workers.platform.shareable.base import round_up

_MOST_PARTS = 4  # vllm-ascend cuts a layer's bytes into keys, values, and an indexer's two


class KeptCache:
    def __init__(self, memory: KeptMemory, tensor_sizes: list[int]) -> None:
        self._size = sum(size + _MOST_PARTS * ALIGNMENT for size in tensor_sizes)
        self._memory, self.found = memory, False
        self._used = 0
        self._addresses: set[int] = set()

    @contextmanager
    def allocating(self, model_runner: Any) -> Iterator[None]:
        """Each runner asks torch.zeros for plain bytes there, and shapes them afterwards."""
        allocate, zeros = model_runner._allocate_kv_cache_tensors, torch.zeros

        def take(*shape: Any, **options: Any) -> Tensor:
            size = shape[0] if len(shape) == 1 and options.get("dtype") == torch.int8 else None
            if not (isinstance(size, int) and 0 < size <= self._size - self._used):
                return zeros(*shape, **options)
            mapping, found = self._memory.cache("vllm", self._size)
            self.found = self.found if self._used else found
            tensor = mapping.tensor(self._used, size, torch.int8)
            self._used += round_up(size, ALIGNMENT)
            self._addresses.add(tensor.data_ptr())
            return tensor

        def allocate_kept(config: object) -> Any:
            with replaced(torch, "zeros", take):
                return allocate(config)

        with replaced(model_runner, "_allocate_kv_cache_tensors", allocate_kept):
            yield

    def holds(self, tensors: list[Tensor]) -> bool:
        return all(each.untyped_storage().data_ptr() in self._addresses for each in tensors)
