"""Reads checked tensors from a model's safetensors files."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepring._shared.weight_files import INDEX, SINGLE, DamagedIndexError, weight_files
from workers import kernels
from workers.backends.torch.lora import TorchLoraSlots
from workers.errors import ConfigError

_STORED_TYPES = ("F32", "BF16", "F16")


class Weights:
    """Reads only the files' headers until a tensor is asked for."""

    def __init__(self, model_dir: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.lora = TorchLoraSlots(device)  # what adapters add to these weights
        self._model_dir = model_dir
        self._used = {"lm_head.weight"}  # a copy, if the embeddings are tied
        self._tensors: dict[str, tuple[Path, Any]] = {}  # the file, and a lazy slice of it
        for path in _files(model_dir):
            try:
                file: Any = safe_open(path, framework="pt")
            except FileNotFoundError:
                raise ConfigError(
                    f"the weight file {path} is missing or may not be read. "
                    "Download the model again, or check the file's permissions"
                ) from None
            except (SafetensorError, OSError) as error:
                raise ConfigError(
                    f"the weight file {path} is damaged or cut short ({error}). "
                    "Delete it and download it again"
                ) from None
            names = file.keys()
            self._tensors |= {name: (path, file.get_slice(name)) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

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
        """A copy on the device, of `part` of the leading axes. The rest is not read.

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
        # Always a copy: the source maps the file, which may be replaced while the model runs.
        tensor = source.to(self.device, dtype, copy=True)
        if not _finite(tensor):
            raise ConfigError(
                f"the tensor {name} in {path} has values too large for {dtype}. Use another --dtype"
                if _finite(source)
                else f"the tensor {name} in {path} holds NaN or infinity, so the file is damaged. "
                "Delete it and download it again"
            )
        return tensor


def _of_any_expert(name: str) -> str:
    return re.sub(r"experts\.\d+", "experts", name)


def _finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.amin()) and math.isfinite(tensor.amax())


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
