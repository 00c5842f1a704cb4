"""The tensors of safetensors files, and whether they can stand in for the running model's."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.errors import ConfigError

# Saving a model again may drop these.
_OPTIONAL = ("lm_head.weight", "rotary_emb.inv_freq")
# If it is tied to the head, either may be stored.
_EMBEDDING = "embed_tokens.weight"
# A load converts among these. Values of any other type mean something only with their scales.
_FLOATS = {"F64", "F32", "BF16", "F16"}

Forms = Mapping[str, tuple[str, list[int]]]  # each tensor's type and shape


def open_tensors(files: Iterable[Path]) -> dict[str, tuple[Path, Any]]:
    """Each one's file, and a lazy slice of it."""
    tensors: dict[str, tuple[Path, Any]] = {}
    for path in files:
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
        tensors |= {name: (path, file.get_slice(name)) for name in names}
    return tensors


def forms(tensors: Mapping[str, tuple[Path, Any]]) -> Forms:
    return {name: (stored.get_dtype(), stored.get_shape()) for name, (_, stored) in tensors.items()}


def is_finite(tensor: Tensor) -> bool:
    """The sum is quicker to get than the extremes, but may overflow where no value does."""
    return math.isfinite(tensor.sum()) or all(map(math.isfinite, tensor.aminmax()))


def check_fit(running: Forms, other: Forms, folder: Path) -> None:
    if misfit := next(_misfits(running, other, folder), ""):
        raise ConfigError(f"the tensor {misfit}. An update takes weights of the same architecture")


def _misfits(running: Forms, other: Forms, folder: Path) -> Iterator[str]:
    for name, (dtype, shape) in other.items():
        our_dtype, our_shape = running.get(name, (dtype, shape))
        if shape != our_shape:
            yield f"{name} in {folder} has the shape {shape}, and the running model's {our_shape}"
        if dtype != our_dtype and not {dtype, our_dtype} <= _FLOATS:
            yield f"{name} in {folder} has the type {dtype}, and the running model's {our_dtype}"
    missing = sorted(name for name in running.keys() - other.keys() if not name.endswith(_OPTIONAL))
    new = other.keys() - running.keys()
    added = sorted(name for name in new if not name.endswith((*_OPTIONAL, _EMBEDDING)))
    # With both, only the load can tell, since one model has several namings.
    if missing and all(name.endswith(_OPTIONAL) for name in new):
        yield f"{missing[0]} is in no weight file of {folder}"
    if added and not missing:
        yield f"{added[0]} in {folder} is not in the running model"
