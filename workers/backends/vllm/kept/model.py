"""One of vLLM's models, with its processed weights in kept memory.

The first worker loads it as vLLM does, and then moves the weights. A replacement lets vLLM build
and process the model without them, a layer at a time, so that each quantization method sets up its
own kernels. Then it lays every tensor that it finds over the kept bytes.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader import base_loader, utils
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor

from workers.backends.vllm.kept.hollow import Hollow
from workers.backends.vllm.kept.patching import around_processing, replaced
from workers.backends.vllm.kept.storages import (
    LARGE_BYTES,
    Storages,
    by_storage,
    has_storage,
    identity,
    size_of,
)
from workers.backends.vllm.kept.walk import Walk, module_paths
from workers.kept import KeptWeights
from workers.kept.weights import ALIGNMENT
from workers.platform.memory import release_freed
from workers.platform.shareable.base import round_up

# Weights are moved in batches, of which the device holds two copies for a moment.
_BATCH_BYTES = {"cpu": 128 << 20}
_DEVICE_BATCH_BYTES = 1 << 30

Groups = dict[str, dict[str, Tensor]]  # as `by_storage` gives


class Unfit(Exception):
    """This build of the model is not the one whose weights were kept."""


class KeptModel:
    groups: Groups  # from `load` or `map_again` on: the tensors that follow from the checkpoint
    handlers: dict[str, Any]
    scalars: dict[str, str]

    def __init__(self, kept: KeptWeights, name: str, storages: Storages) -> None:
        self.kept, self.storages, self._name = kept, storages, name
        # Why the tensors in `groups` are not all that follow from the checkpoint.
        self.obstacle = ""
        # Small ones stay where they are, since kernels may write them. `kept` has their values.
        self.copied: set[str] = set()
        self._constants: dict[int, Tensor] = {}  # large, and built from the config alone
        self._originals: dict[str, Tensor] = {}
        self._flags_of_the_load: list[tuple[str, str]] = []

    def bytes_of(self, name: str) -> Tensor:
        return self.kept.bytes[self._name + name]

    def load(self, loader: Any, load_model: Callable[[], nn.Module]) -> nn.Module:
        load_weights, earlier = loader.load_weights, {}

        def load_and_note(model: nn.Module, model_config: object) -> None:
            state = self._note_constants(model)
            earlier.update({identity(each): each for each in _all_tensors()})
            for each in state:
                earlier.pop(each, None)
            before = _flags(model)
            load_weights(model, model_config)
            self._flags_of_the_load = sorted(_flags(model) - before)
            self._originals = {name: each.detach().clone() for name, each in _scales(model)}

        with replaced(loader, "load_weights", load_and_note):
            model = load_model()
        walk = self._walk(model)
        self.obstacle = self._find_obstacle(walk, set(earlier))
        return model

    def move(self) -> None:
        """Follows `load`, unless there is an obstacle."""
        storages, layouts = self.storages, {}
        for name, group in self.groups.items():
            layouts[name] = {path: storages.layout(tensor) for path, tensor in group.items()}
            is_small = size_of(group[name]) < LARGE_BYTES
            if is_small and not (_is_parameter(group) and storages.is_on_device(group[name])):
                self.copied.add(name)
        sources = {name: group[name] for name, group in self.groups.items()}
        sources |= {f"{name} as stored": each for name, each in self._originals.items()}
        for batch in _batches(sources, _BATCH_BYTES.get(storages.device.type, _DEVICE_BATCH_BYTES)):
            self.kept.reserve(sum(round_up(size_of(sources[name]), ALIGNMENT) for name in batch))
            for name in batch:
                memory = self.kept.take(self._name + name, size_of(sources[name]))
                memory.copy_(storages.bytes_of(sources[name]))
                if name in layouts and name not in self.copied:
                    self._lay_over(memory, self.groups[name], layouts[name])
            release_freed()
        self._originals = {}
        notes = {"layouts": layouts, "copied": sorted(self.copied), "scalars": self.scalars}
        self.kept.notes[self._name] = notes | {"flags": self._flags_of_the_load}

    def map_again(self, loader: Any, load_model: Callable[[], nn.Module]) -> nn.Module:
        hollow, paths = Hollow(), {}

        def load_scales(model: nn.Module, _: object) -> None:
            """Processing may decide by them, and keep numbers that it derives from them."""
            self._note_constants(model)
            paths.update(module_paths(model))
            for name, scale in _scales(model):
                self.storages.bytes_of(scale).copy_(self.bytes_of(f"{name} as stored"))
            for path, name in self.kept.notes[self._name]["flags"]:
                setattr(model.get_submodule(path), name, True)

        @contextmanager
        def with_memory(module: nn.Module) -> Iterator[None]:
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:  # it would have been quantized as it was loaded
                    with self.storages.device:
                        setattr(module, name, materialize_meta_tensor(parameter))
            for tensor in hollow.refill(Walk(module, paths).tensors.values()):
                if self.storages.device.type != "cpu":  # where pages are free until touched
                    self.storages.bytes_of(tensor).zero_()
            yield
            found = Walk(module, paths).tensors.values()
            hollow.empty(each for each in found if identity(each) not in self._constants)

        with (
            replaced(loader, "load_weights", load_scales),
            replaced(base_loader, "finalize_layerwise_processing", lambda *_: None),
            replaced(utils, "record_metadata_for_reloading", lambda _: None),
            hollow.while_building(),
            around_processing(with_memory),
        ):
            model = load_model()
        notes = self.kept.notes[self._name]
        self._walk(model)
        self.copied = set(notes["copied"])
        compare_scalars(notes["scalars"], self.scalars)
        if odd := _paths(notes["layouts"]) ^ _paths(self.groups):
            raise Unfit(f"only one of two builds of the model has {min(odd)}")
        tensors = {path: each for group in self.groups.values() for path, each in group.items()}
        self.groups = {}
        for name, layouts in notes["layouts"].items():
            self.groups[name] = {path: tensors[path] for path in layouts}
            if name not in self.copied:
                self._lay_over(self.bytes_of(name), self.groups[name], layouts)
        self.refresh_copies()
        return model

    def refresh_copies(self) -> None:
        for name in self.copied:
            self.storages.bytes_of(self.groups[name][name]).copy_(self.bytes_of(name))

    def lend_bytes(self) -> None:
        """Lets an update work on weights that were never moved."""
        for name, group in self.groups.items():
            self.kept.bytes.setdefault(self._name + name, self.storages.bytes_of(group[name]))

    def _lay_over(self, memory: Tensor, group: dict[str, Tensor], layouts: dict[str, Any]) -> None:
        for path, tensor in group.items():
            tensor.data = self.storages.over(memory, layouts[path])

    def _note_constants(self, model: nn.Module) -> set[int]:
        """Just after it is built. Gives the storages that a checkpoint may fill."""
        state = {identity(each) for each in _state(model)}
        for tensor in Walk(model).tensors.values():
            if identity(tensor) not in state and size_of(tensor) >= LARGE_BYTES:
                self._constants[identity(tensor)] = tensor
        return state

    def _walk(self, model: nn.Module) -> Walk:
        walk = Walk(model)
        self.handlers, self.scalars = walk.handlers, walk.scalars
        self.groups = by_storage(
            {
                path: tensor
                for path, tensor in walk.tensors.items()
                if identity(tensor) not in self._constants and not tensor.is_meta
            }
        )
        return walk

    def _find_obstacle(self, walk: Walk, earlier: set[int]) -> str:
        if walk.opaque:
            return f"{walk.opaque[0]} is no plain tensor"
        for name, group in self.groups.items():
            if size_of(group[name]) >= LARGE_BYTES and not self.storages.is_on_device(group[name]):
                return f"{name} is offloaded"
            for path, tensor in group.items():
                if not self.storages.can_move(tensor):
                    return f"{path} is in a form that cannot be moved"
        gc.collect()
        known = {id(each) for each in (*walk.tensors.values(), *walk.workspaces)}
        storages = {identity(group[name]) for name, group in self.groups.items()}
        for tensor in _all_tensors():
            is_stray = id(tensor) not in known and identity(tensor) not in earlier
            is_weight = identity(tensor) in storages or size_of(tensor) >= LARGE_BYTES
            if is_stray and is_weight and self.storages.is_on_device(tensor):
                return f"the load left a tensor of shape {list(tensor.shape)} outside the model"
        return ""


def compare_scalars(expected: dict[str, str], found: dict[str, str]) -> None:
    for path, value in found.items():
        if expected.get(path, value) != value:
            raise Unfit(f"{path} is {value} and was {expected[path]}")


def _state(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        yield from module.parameters(recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def _flags(model: nn.Module) -> set[tuple[str, str]]:
    """A loader may note that a tensor has come, as vllm-ascend's does for a norm's bias."""
    return {
        (path, name)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if value is True and name != "_already_called_process_weights_after_loading"
    }


def _scales(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The small parameters of layers that are stored quantized."""
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        is_plain = method is None or "Unquantized" in type(method).__name__
        if not (is_plain or getattr(method, "uses_meta_device", False)):
            for name, parameter in module.named_parameters(recurse=False):
                if 0 < size_of(parameter) == parameter.nbytes < LARGE_BYTES:
                    yield f"{path}.{name}", parameter


def _all_tensors() -> Iterator[Tensor]:
    for each in gc.get_objects():
        if issubclass(type(each), Tensor) and has_storage(each) and not each.is_meta:
            yield each


def _is_parameter(group: dict[str, Tensor]) -> bool:
    return any(isinstance(each, nn.Parameter) for each in group.values())


def _paths(groups: dict[str, dict[str, Any]]) -> set[str]:
    return {path for group in groups.values() for path in group}


def _batches(tensors: dict[str, Tensor], limit: int) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if room <= 0:
            batches.append([])
            room = limit
        batches[-1].append(name)
        room -= size_of(tensor)
    return batches
