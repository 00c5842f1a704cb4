"""Builds a model whose large weights take no memory, beside the weights that fill the device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from workers.backends.vllm.kept.storages import LARGE_BYTES, identity, size_of


class Hollow:
    """Resizing a storage to nothing leaves all its tensors as they are, views and ties included."""

    def __init__(self) -> None:
        self._emptied: dict[int, tuple[torch.UntypedStorage, int]] = {}

    @contextmanager
    def while_building(self) -> Iterator[None]:
        """A layer is emptied once its parent is complete, whose constructor may still write it."""
        done: set[int] = set()

        def on_complete(_: nn.Module, __: str, complete: nn.Module | None) -> None:
            if complete is not None and id(complete) not in done:
                done.add(id(complete))
                for child in complete.children():
                    self.empty_layer(child)

        with register_module_module_registration_hook(on_complete):
            yield

    def empty_layer(self, module: nn.Module) -> None:
        """Only vLLM's own kinds of layer, which are all processed after the load."""
        if getattr(module, "quant_method", None) is not None:
            self.empty(module.parameters(recurse=False))

    def empty(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if not tensor.is_meta and storage.nbytes() >= LARGE_BYTES and storage.resizable():
                self._emptied[identity(tensor)] = storage, storage.nbytes()
                storage.resize_(0)

    def size_of(self, tensor: Tensor) -> int:
        """Of its storage, when that is not emptied."""
        emptied = self._emptied.get(identity(tensor))
        return emptied[1] if emptied else size_of(tensor)

    def refill(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        """Gives one for each storage that has memory again, of any contents."""
        for tensor in tensors:
            if emptied := self._emptied.pop(identity(tensor), None):
                emptied[0].resize_(emptied[1])
                yield tensor
