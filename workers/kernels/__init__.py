"""C kernels for float32 on an x86 cpu. Without AVX2 or AVX-512, torch does their work."""

import torch

from workers.kernels import launch
from workers.kernels.launch import Graph
from workers.kernels.matrix import Matrix
from workers.kernels.ops import TILE_QUERIES, Pages, add, attend, norm, rotate, store, swiglu

__all__ = [
    "TILE_QUERIES",
    "Graph",
    "Matrix",
    "Pages",
    "accepts",
    "add",
    "attend",
    "norm",
    "rotate",
    "store",
    "supports",
    "swiglu",
]


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and device.type == "cpu" and launch.isa is not None


def accepts(tensor: torch.Tensor) -> bool:
    return supports(tensor.device, tensor.dtype)
