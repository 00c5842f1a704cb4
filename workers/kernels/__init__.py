"""C kernels for float32 and bfloat16 on an x86 cpu. Without AVX2, torch does their work."""

import torch

from workers.kernels import launch
from workers.kernels.launch import Graph
from workers.kernels.matrix import Matrix
from workers.kernels.ops import (
    DTYPES,
    TILE_QUERIES,
    Pages,
    add,
    attend,
    norm,
    rotate,
    store,
    swiglu,
)
from workers.kernels.packing import pack

__all__ = [
    "TILE_QUERIES",
    "Graph",
    "Matrix",
    "Pages",
    "accepts",
    "activation_dtype",
    "add",
    "attend",
    "norm",
    "pack",
    "rotate",
    "store",
    "supports",
    "swiglu",
]


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype in DTYPES and device.type == "cpu" and launch.isa is not None


def activation_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Of what passes between a model's operations, when its weights and KV are in `dtype`."""
    return torch.float32 if supports(device, dtype) else dtype


def accepts(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.float32 and supports(tensor.device, tensor.dtype)
