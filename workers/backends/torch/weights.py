"""Reads checked tensors from a model's safetensors files."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepring._shared.weight_files import INDEX, SINGLE, DamagedIndexError, weight_files
from workers import kernels
from workers.backends.torch.linear import Linear
from workers.backends.torch.lora import TorchLoraSlots
from workers.errors import ConfigError
from workers.kept import KeptWeights, checkpoint
from workers.kept.weights import does_not_fit

_STORED_TYPES = ("F32", "BF16", "F16")

T = TypeVar("T")


class Weights:
    """Reads only the files' headers until a tensor is asked for, and none if `kept` has them all.

    A model holds only what `keep` and `linear` give, and reads only within their callbacks.
    """

    def __init__(
        self,
        model_dir: Path,
        dtype: torch.dtype,
        device: torch.device,
        kept: KeptWeights | None = None,
        prefix: str = "",
    ) -> None:
        """`prefix` sets apart the names of models that share `kept`."""
        self.dtype, self.device = dtype, device
        self.lora = TorchLoraSlots(device)  # what adapters add to these weights
        self.kept = kept or KeptWeights(device)
        self._notes: dict[str, Any] = self.kept.notes.setdefault(f"{prefix}model", {})
        self._model_dir, self._prefix = model_dir, prefix
        self._used = {"lm_head.weight"}  # a copy, if the embeddings are tied
        self._tensors: dict[str, tuple[Path, Any]] = {}  # the file, and a lazy slice of it
        if self.kept.needs_values:
            self._tensors = checkpoint.open_tensors(_files(model_dir))
            self.recall("forms", lambda: checkpoint.forms(self._tensors))

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def check_fit(self, model_dir: Path) -> None:
        """Of other files, by their headers."""
        other = checkpoint.forms(checkpoint.open_tensors(_files(model_dir)))
        checkpoint.check_fit(self._notes["forms"], other, model_dir)

    def close(self) -> None:
        """Lets go of the files."""
        self._tensors = {}

    def recall(self, name: str, find: Callable[[], T]) -> T:
        """What the first load found out. It must be JSON."""
        if name not in self._notes:
            self._notes[name] = find()
        found: T = self._notes[name]
        return found

    def keep(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        if self.kept.needs_values:
            tensor = read()
            self._note(name, tensor)
            self._take(name, tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return self._kept(name)

    def linear(
        self, name: str, read: Callable[[], Tensor], read_bias: Callable[[], Tensor] | None = None
    ) -> Linear:
        """`read` gives the matrix, from `read_matrix`."""
        dtype = kernels.activation_dtype(self.device, self.dtype)
        bias = self.keep(f"{name}.bias", lambda: read_bias().to(dtype)) if read_bias else None
        if not kernels.supports(self.device, self.dtype):
            return Linear(self.keep(name, read), bias, self.dtype)
        if self.kept.needs_values:
            weight = read()
            self._note(f"{name} before packing", weight)
            self._note(name, kernels.pack(weight, partial(self._take, name)))
        _, shape = self._notes[f"{name} before packing"]
        return Linear(self._kept(name), bias, self.dtype, shape)

    def _take(self, name: str, size: int) -> Tensor:
        return self.kept.take(self._prefix + name, size)

    def _note(self, name: str, tensor: Tensor) -> None:
        form = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        if self._notes.setdefault(name, form) != form:
            raise does_not_fit(name.split()[0])

    def _kept(self, name: str) -> Tensor:
        dtype, shape = self._notes[name]
        return self.kept.bytes[self._prefix + name].view(getattr(torch, dtype)).view(shape)

    @property
    def unused(self) -> list[str]:
        """What no rank reads: a sign that config.json belongs to other weights."""
        names = (name for name in self._tensors if not name.endswith("rotary_emb.inv_freq"))
        return sorted(name for name in names if _of_any_expert(name) not in self._used)

    @property
    def matrix_itemsize(self) -> int:
        """The most that `read_matrix` gives."""
        tensors = (stored for _, stored in self._tensors.values())
        types = {each.get_dtype() for each in tensors if len(each.get_shape()) > 1}
        narrow = kernels.supports(self.device, self.dtype) and types in ({"BF16"}, {"F16"})
        return 2 if narrow else self.dtype.itemsize

    def first_of(self, names: Sequence[str]) -> str:
        """The name under which this checkpoint has a tensor."""
        for name in names:
            if name in self._tensors:
                return name
        raise ConfigError(
            f"the tensor {' or '.join(names)} is in no weight file of {self._model_dir}. "
            "Check that config.json belongs to these weights, or download the model again"
        )

    def read_matrix(self, name: str, *shape: int, part: Sequence[range] = ()) -> Tensor:
        """For a Linear. The cpu's kernels widen it as they go, and so read half the memory."""
        return self.read(
            name, *shape, part=part, widen=not kernels.supports(self.device, self.dtype)
        )

    def read(
        self, name: str, *shape: int, part: Sequence[range] = (), widen: bool = True
    ) -> Tensor:
        """`part` of the leading axes, on the device. The rest is not read. It may map the file.

        Without `widen`, a tensor stored in fewer bits keeps them.
        """
        path, stored = self._tensors[self.first_of([name])]
        self._used.add(_of_any_expert(name))
        if stored.get_dtype() not in _STORED_TYPES:
            raise ConfigError(
                f"the tensor {name} in {path} has the type {stored.get_dtype()}, and the torch "
                f"backend reads {', '.join(_STORED_TYPES)}. Use a model that is not quantized"
            )
        if tuple(stored.get_shape()) != shape:
            raise ConfigError(
                f"the tensor {name} in {path} has the shape {stored.get_shape()}, but config.json "
                f"implies {list(shape)}. Use the config.json that belongs to these weights"
            )
        source: Tensor = stored[tuple(slice(axis.start, axis.stop) for axis in part) or slice(None)]
        dtype = self.dtype if widen or source.itemsize >= self.dtype.itemsize else source.dtype
        tensor = source.to(self.device, dtype)
        if not checkpoint.is_finite(tensor):
            raise ConfigError(
                f"the tensor {name} in {path} has values too large for {dtype}. Use another --dtype"
                if checkpoint.is_finite(source)
                else f"the tensor {name} in {path} holds NaN or infinity, so the file is damaged. "
                "Delete it and download it again"
            )
        return tensor


def _of_any_expert(name: str) -> str:
    return re.sub(r"experts\.\d+", "experts", name)


def _files(model_dir: Path) -> list[Path]:
    try:
        if files := weight_files(model_dir):
            return files
    except DamagedIndexError as error:
        raise ConfigError(str(error)) from None
    if pickled := sorted(model_dir.glob("pytorch_model*.bin")):
        raise ConfigError(
            f"{model_dir} has only pickled weights ({pickled[0].name}), which can run code when "
            "read. Convert them to safetensors with transformers' save_pretrained"
        )
    raise ConfigError(f"{model_dir} has neither {SINGLE} nor {INDEX}. Download the model's weights")
