"""Looks over a model's weight files before vLLM reads them.

vLLM names no file when one is damaged, and it leaves the layers of a missing shard uninitialised.
"""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from stepring._shared.weight_files import DamagedIndexError, modelslim_shards, weight_files
from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm import options
from workers.errors import ConfigError, OutOfMemoryError
from workers.placement import Placement
from workers.platform import memory


def safetensors_of(spec: Spec) -> list[Path]:
    """Other formats are left to vLLM."""
    is_plain = options.chosen(spec).get("load_format", "auto") in ("auto", "safetensors")
    return files(Path(spec.model_dir)) if is_plain else []


def verify(spec: Spec, placement: Placement) -> None:
    itemsize = getattr(torch, spec.dtype).itemsize
    size = sum(_loaded_bytes(file, itemsize) for file in safetensors_of(spec))
    size = size // (spec.tp * max(1, spec.pp)) * placement.local_world_size
    # On the cpu no allocation fails: the kernel kills the process once the pages are written.
    if spec.device == "cpu" and size > (available := memory.available_host_bytes()):
        raise OutOfMemoryError(
            f"the weights need {memory.format_bytes(size)} as {spec.dtype}, and only "
            f"{memory.format_bytes(available)} is free: free some memory, or use a smaller "
            "model or --dtype"
        )


def detach_from_files(model: torch.nn.Module) -> None:
    """A tensor that still maps a weight file would change whenever that is overwritten."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    mapped = [
        range(*(int(address, 16) for address in addresses.split("-")))
        for addresses, *_, name in (line.split(maxsplit=5) for line in lines)
        if name.startswith("/") and ".so" not in Path(name).suffixes and Path(name).is_file()
    ]
    for tensor in (*model.parameters(), *model.buffers()):
        is_dense = tensor.is_cpu and tensor.layout == torch.strided
        if is_dense and (address := tensor.data_ptr()) and any(address in each for each in mapped):
            tensor.data = tensor.data.clone()


def files(folder: Path) -> list[Path]:
    try:
        listed = weight_files(folder, index_first=True)
        return listed or sorted({*folder.glob("*.safetensors"), *modelslim_shards(folder)})
    except DamagedIndexError as error:
        raise ConfigError(str(error)) from None


def _loaded_bytes(file: Path, itemsize: int) -> int:
    """Quantized tensors are counted at a byte for each element, which is the least they take."""
    try:
        with safe_open(file, "pt") as tensors:
            return sum(
                math.prod(tensor.get_shape())
                * (itemsize if tensor.get_dtype() in ("F32", "F16", "BF16") else 1)
                for tensor in map(tensors.get_slice, tensors.keys())
            )
    except FileNotFoundError as error:
        raise ConfigError(f"weight file {file} is missing: download the model again") from error
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"weight file {file} cannot be read ({error}): download the model again"
        ) from error
