"""Writes another checkpoint's weights over a running model's, at the addresses that graphs hold.

vLLM loads and processes a second model, as it did the first. Each of its large tensors lies in the
running one's memory if it has the same form there. If not, it waits on the host for its layer's
turn. So the device needs room for one layer more.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import layerwise

from workers.backends.vllm import missing_tensors
from workers.backends.vllm.kept.hollow import Hollow
from workers.backends.vllm.kept.model import KeptModel, Unfit, compare_scalars
from workers.backends.vllm.kept.patching import around_processing, replaced
from workers.backends.vllm.kept.storages import LARGE_BYTES, by_storage, size_of
from workers.backends.vllm.kept.walk import Walk, module_paths
from workers.errors import ConfigError
from workers.kept.checkpoint import is_finite
from workers.kept.weights import does_not_fit, require_host_room


def overwrite(running: KeptModel, config: VllmConfig, model_dir: Path) -> dict[str, Any]:
    """Gives the new model's oneDNN handlers, which stand for weights that cannot be written."""
    compilation, update = config.compilation_config, _Update(running)
    loader, process = _CheckingLoader(config.load_config, update), layerwise._layerwise_process

    def quantize_and_write(layer: nn.Module, info: object) -> None:
        process(layer, info)
        update.write_through(layer)

    with (
        set_current_vllm_config(config),
        # A layer registers itself in these.
        replaced(compilation, "static_forward_context", {}),
        replaced(compilation, "static_all_moe_layers", []),
        replaced(config.model_config, "model", str(model_dir)),
        replaced(layerwise, "_layerwise_process", quantize_and_write),
        missing_tensors.refused(config),
        update.hollow.while_building(),
        around_processing(update.on_the_device),
    ):
        walk = Walk(loader.load_model(config, config.model_config))
    update.finish(walk)
    return walk.handlers


class _Update:
    def __init__(self, running: KeptModel) -> None:
        self.hollow = Hollow()
        self._running, self._storages = running, running.storages
        self._paths: dict[int, str] = {}
        self._on_host: set[int] = set()  # the ids of tensors

    def find_room(self, model: nn.Module) -> None:
        self._paths, waiting = module_paths(model), []
        for name, group in by_storage(Walk(model).tensors).items():
            size = self.hollow.size_of(group[name])
            if size == size_of(group[name]):
                continue
            if self._fits(name, group[name], size):
                self._lay_over(self._running.bytes_of(name).zero_(), group)
            else:
                waiting.append((size, group))
        require_host_room(sum(size for size, _ in waiting))
        for size, group in waiting:
            memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
            for tensor in group.values():
                tensor.data = self._storages.over(
                    memory, [*self._storages.layout(tensor)[:4], None]
                )
                if self._storages.device.type != "cpu":
                    self._on_host.add(id(tensor))

    @contextmanager
    def on_the_device(self, module: nn.Module) -> Iterator[None]:
        for tensor in Walk(module, self._paths).tensors.values() if self._on_host else ():
            if id(tensor) in self._on_host:
                self._on_host.remove(id(tensor))
                tensor.data = tensor.data.to(self._storages.device)
        yield
        if (scales := getattr(module, "weight_scale", None)) is not None:
            # oneDNN has only the address of int8's scales, and outlives the second model.
            for handler in Walk(module, self._paths).handlers.values():
                handler.scales = scales.untyped_storage()
        self.write_through(module)

    def write_through(self, module: nn.Module) -> None:
        for name, group in by_storage(Walk(module, self._paths).tensors).items():
            size = size_of(group[name])
            if size >= LARGE_BYTES and self._fits(name, group[name], size):
                self._lay_over(self._write(name, group[name]), group)

    def finish(self, walk: Walk) -> None:
        try:
            compare_scalars(self._running.scalars, walk.scalars)
        except Unfit as error:
            raise ConfigError(
                f"{error}, a number that kernels and graphs hold: restart with these weights"
            ) from None
        if odd := walk.handlers.keys() ^ self._running.handlers.keys():
            raise does_not_fit(min(odd))
        for name in self._running.groups:
            tensor = walk.tensors.get(name)
            if tensor is None or not self._fits(name, tensor, size_of(tensor)):
                raise does_not_fit(name)
            self._write(name, tensor)

    def _fits(self, name: str, tensor: Tensor, size: int) -> bool:
        running, layout = self._running, self._storages.layout
        return (
            name in running.groups
            and size == len(running.bytes_of(name))
            and layout(tensor) == layout(running.groups[name][name])
        )

    def _write(self, name: str, tensor: Tensor) -> Tensor:
        memory = self._running.bytes_of(name)
        if tensor.untyped_storage().data_ptr() != memory.data_ptr():
            memory.copy_(self._storages.bytes_of(tensor))
        return memory

    def _lay_over(self, memory: Tensor, group: dict[str, Tensor]) -> None:
        layouts = [self._storages.layout(tensor) for tensor in group.values()]
        for tensor, layout in zip(group.values(), layouts, strict=True):
            tensor.data = self._storages.over(memory, layout)


class _CheckingLoader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: object, update: _Update) -> None:
        super().__init__(load_config)
        self._update = update

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self._update.find_room(model)
        super().load_weights(model, model_config)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterable[tuple[str, Tensor]]:
        for name, tensor in super().get_all_weights(model_config, model):
            if tensor.is_floating_point() and tensor.itemsize > 1 and not is_finite(tensor):
                raise ConfigError(
                    f"the tensor {name} in {model_config.model} holds NaN or infinity, so its "
                    "file is damaged"
                )
            yield name, tensor
