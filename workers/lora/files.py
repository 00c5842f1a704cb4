"""Reads an adapter's folder, and checks it against the model."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepring.v1 import lora_pb2 as pb
from workers.lora.errors import AdapterError
from workers.lora.options import PeftConfig, read_options

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_STORED_TYPES = ("F32", "BF16", "F16")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


class ModuleShape(NamedTuple):
    """Of a module's whole matrix, however it is split over ranks."""

    outputs: int
    inputs: int


class LoraMatrices(NamedTuple):
    """A module's matrix gains `b @ a`. The scale is part of `b`."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)


@dataclass(frozen=True)
class AdapterWeights:
    digest: str
    rank: int
    deltas: dict[str, LoraMatrices]  # by module, on the host


def read_adapter(
    folder: Path, modules: Mapping[str, ModuleShape], max_rank: int, dtype: torch.dtype
) -> AdapterWeights:
    """`modules` are those that an adapter may change. Raises AdapterError."""
    path = folder / WEIGHTS
    with _reading(folder):
        options = read_options(_existing(folder / CONFIG))
        ranks = _ranks(folder, options, modules, max_rank)
        # First the header alone, so that a wrong file of any size is refused at once.
        _check_header(path, _open(_existing(path)), modules, ranks)
        with _private_copy(path) as file:
            _check_header(path, file, modules, ranks)
            digest, deltas = _read(path, file, options, sorted(ranks), dtype)
        return AdapterWeights(digest, max(ranks.values()), deltas)


def check_files(
    folder: Path, expected: Callable[[str, ModuleShape], ModuleShape | None], max_rank: int
) -> dict[str, ModuleShape]:
    """Gives the modules, from the header. `expected` corrects a stored shape, or denies it."""
    path = folder / WEIGHTS
    with _reading(folder):
        options = read_options(_existing(folder / CONFIG))
        file = _open(_existing(path))
        shapes = {name: file.get_slice(name).get_shape() or [0] for name in file.keys()}  # noqa: SIM118
        modules = {}
        for module in sorted({found[1] for found in map(_TENSOR.fullmatch, shapes) if found}):
            a, b = (shapes.get(name, [0]) for name in _tensor_names(module))
            if shape := expected(module, ModuleShape(b[0], a[-1])):
                modules[module] = shape
        _check_header(path, file, modules, _ranks(folder, options, modules, max_rank))
        return modules


def _ranks(
    folder: Path, options: PeftConfig, modules: Mapping[str, ModuleShape], max_rank: int
) -> dict[str, int]:
    ranks = {module: options.rank(module) for module in modules if options.selects(module)}
    if (rank := max(ranks.values(), default=0)) > max_rank:
        raise AdapterError(
            pb.LORA_OUTCOME_RANK_TOO_HIGH,
            f"{folder} has rank {rank}, and the limit is {max_rank}. Raise --max-lora-rank",
        )
    return ranks


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AdapterError(pb.LORA_OUTCOME_BAD_PATH, f"cannot read {folder}: {error}") from None
    except SafetensorError as error:
        message = f"{folder / WEIGHTS} is damaged or cut short ({error}). Copy it again"
        raise AdapterError(pb.LORA_OUTCOME_DAMAGED, message) from None


def _existing(path: Path) -> Path:
    if path.is_file():
        return path
    if path.name == WEIGHTS and path.with_name(PICKLED).exists():
        raise AdapterError(
            pb.LORA_OUTCOME_UNSUPPORTED,
            f"{path.parent} has only {PICKLED}, which can run code when read. "
            "Save it as safetensors with peft's save_pretrained",
        )
    lack = f"has no file {path.name}" if path.parent.is_dir() else "is no folder"
    message = f"{path.parent} {lack}. Give the folder that peft's save_pretrained wrote"
    raise AdapterError(pb.LORA_OUTCOME_BAD_PATH, message)


def _open(path: Path) -> Any:
    return safe_open(path, framework="pt")


@contextmanager
def _private_copy(path: Path) -> Iterator[Any]:
    """safetensors maps its file, and the worker would die if a trainer cut that short meanwhile."""
    with path.open("rb") as source, os.fdopen(os.memfd_create("adapter"), "wb") as copy:
        shutil.copyfileobj(source, copy, 16 << 20)
        copy.flush()
        yield _open(Path(f"/proc/self/fd/{copy.fileno()}"))


def _tensor_names(module: str) -> list[str]:
    return [f"base_model.model.{module}.lora_{half}.weight" for half in "AB"]


def _check_header(
    path: Path, file: Any, modules: Mapping[str, ModuleShape], ranks: Mapping[str, int]
) -> None:
    names = set(file.keys())
    for name in sorted(names):
        found = _TENSOR.fullmatch(name)
        if not (found and found[1] in modules):
            raise _foreign(path, name, found[1] if found else "", modules)
    if not ranks:
        raise AdapterError(
            pb.LORA_OUTCOME_WRONG_MODEL,
            f"target_modules in {path.with_name(CONFIG)} selects no module of this model",
        )
    for module, rank in ranks.items():
        a, b = _tensor_names(module)
        if a not in names or b not in names:
            raise AdapterError(
                pb.LORA_OUTCOME_DAMAGED if names & {a, b} else pb.LORA_OUTCOME_WRONG_MODEL,
                f"{path} lacks {b if a in names else a}, though target_modules selects that "
                "module. Check that the adapter is whole, and was made for this model",
            )
        _check_pair(path, module, modules[module], rank, file.get_slice(a), file.get_slice(b))


def _foreign(
    path: Path, name: str, module: str, modules: Mapping[str, ModuleShape]
) -> AdapterError:
    if re.sub(r"\d+", "", module) in {re.sub(r"\d+", "", each) for each in modules}:
        message = f"{path} was made for another model: this one has no {module}"
        return AdapterError(pb.LORA_OUTCOME_WRONG_MODEL, message)
    kinds = ", ".join(dict.fromkeys(each.rpartition(".")[2] for each in modules))
    return AdapterError(
        pb.LORA_OUTCOME_UNSUPPORTED,
        f"{path} has the tensor {name}. Of this model, target_modules may name only {kinds}, "
        "and none of an expert",
    )


def _check_pair(path: Path, module: str, shape: ModuleShape, rank: int, a: Any, b: Any) -> None:
    for stored in (a.get_dtype(), b.get_dtype()):
        if stored not in _STORED_TYPES:
            raise AdapterError(
                pb.LORA_OUTCOME_UNSUPPORTED,
                f"{path} stores {module} as {stored}. Save it as {', '.join(_STORED_TYPES)}",
            )
    a, b = a.get_shape(), b.get_shape()
    if (b[:1], a[1:]) != ([shape.outputs], [shape.inputs]):
        raise AdapterError(
            pb.LORA_OUTCOME_WRONG_MODEL,
            f"{path} was made for another model: its {module} has the shape {b[:1] + a[1:]}, "
            f"and this model's {list(shape)}",
        )
    if a[:1] != [rank] or b[1:] != [rank]:
        raise AdapterError(
            pb.LORA_OUTCOME_DAMAGED,
            f"{module} in {path} has the shapes {a} and {b}, but r and rank_pattern give it rank "
            f"{rank}. Use the {CONFIG} that belongs to these weights",
        )


def _read(
    path: Path, file: Any, options: PeftConfig, chosen: list[str], dtype: torch.dtype
) -> tuple[str, dict[str, LoraMatrices]]:
    digest, deltas = hashlib.sha256(), {}
    for module in chosen:
        a, b = (file.get_tensor(name).float() for name in _tensor_names(module))
        scale = options.scale(module)
        digest.update(f"{module} {len(a)} {scale!r}\n".encode())
        digest.update(a.numpy())
        digest.update(b.numpy())
        deltas[module] = delta = LoraMatrices(a.to(dtype, copy=True), (b * scale).to(dtype))
        if not _finite(a, b):
            message = f"{module} in {path} holds NaN or infinity, so the file is damaged"
            raise AdapterError(pb.LORA_OUTCOME_DAMAGED, message)
        if not _finite(*delta):
            message = f"{module} in {path} has values too large for {dtype}. Use another --dtype"
            raise AdapterError(pb.LORA_OUTCOME_UNSUPPORTED, message)
    return digest.hexdigest(), deltas


def _finite(*tensors: Tensor) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
