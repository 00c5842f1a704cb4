"""Finds a model's tensors, also those that are no parameter, under paths that another build shares.

Processing leaves derived tensors in attributes, in kernels' objects and in closures.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from vllm._custom_ops import CPUDNNLGEMMHandler

from workers.backends.vllm.kept.storages import has_storage

# By the module of their class: objects that may hold weights, and of those the ones that do not.
_HOLDERS = ("vllm", "triton_kernels", "transformers_modules", "types", "workers")
_NO_HOLDERS = (
    "vllm.config",
    "vllm.compilation",
    "vllm.distributed",
    "vllm.transformers_utils",
    "vllm_ascend.ascend_config",
    "vllm_ascend.compilation",
    "vllm_ascend.distributed",
)
_PLAIN = {type(None), bool, int, float, str}
_OF_ANY_MODULE = vars(nn.Module()).keys()


class Walk:
    def __init__(self, start: nn.Module, paths: dict[int, str] | None = None) -> None:
        """Over all that `start` can reach. If that is only part of a model, give its `paths`."""
        self.tensors: dict[str, Tensor] = {}
        self.workspaces: list[Tensor] = []  # which kernels write, and no worker may inherit
        self.opaque: list[str] = []  # the paths of tensors that are not just a storage's bytes
        # oneDNN holds a copy of the weight, which Python cannot reach.
        self.handlers: dict[str, CPUDNNLGEMMHandler] = {}
        # Those that may follow from the weights, as a KV scale does.
        self.scalars: dict[str, str] = {}
        self._paths = paths or module_paths(start)
        self._seen: set[int] = set()
        self._visit(start, "")

    def _visit(self, value: Any, path: str) -> None:
        if isinstance(value, Tensor):
            if not has_storage(value):
                self.opaque.append(path)
            elif "workspace" in path:
                self.workspaces.append(value)
            elif value.numel():
                self.tensors[path] = value
                if value._base is not None:
                    self.tensors[f"{path}._base"] = value._base
        elif isinstance(value, CPUDNNLGEMMHandler):
            self.handlers[path] = value
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            is_module = isinstance(value, nn.Module)
            path = self._paths.get(id(value), path)
            for name, inner in _members(value):
                if type(inner) not in _PLAIN:
                    self._visit(inner, f"{path}.{name}")
                elif is_module and isinstance(inner, bool | float):
                    self.scalars[f"{path}.{name}"] = repr(inner)


def module_paths(model: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in model.named_modules()}


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, nn.Module):
        own = {name: vars(value)[name] for name in vars(value).keys() - _OF_ANY_MODULE}
        return sorted((own | value._parameters | value._buffers | value._modules).items())
    if isinstance(value, dict):
        return ((key, inner) for key, inner in value.items() if type(key) in _PLAIN)
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, FunctionType):
        return _closure(value)
    home = type(value).__module__
    if home.startswith(_HOLDERS) and not home.startswith(_NO_HOLDERS):
        return sorted(getattr(value, "__dict__", {}).items())
    return ()


def _closure(function: FunctionType) -> Iterable[tuple[object, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is unset
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
