"""Gives vLLM's linear layers stepring's cpu kernel, whose packed weights are a plain tensor.

oneDNN, which vLLM would use, packs each matrix into memory of its own that no process can share.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import utils

from workers import kernels
from workers.backends.vllm.kept.patching import replaced


class _Product:
    def __init__(self, matrix: kernels.Matrix) -> None:
        self._matrix = matrix

    def __call__(self, rows: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        product = self._matrix(rows.reshape(-1, rows.shape[-1]).float())
        if bias is not None:
            product += bias
        return product.to(rows.dtype).view(*rows.shape[:-1], product.shape[-1])


def is_possible(is_compiled: bool) -> bool:
    """torch.compile cannot trace the kernel's call."""
    return not is_compiled and kernels.supports(torch.device("cpu"), torch.float32)


@contextmanager
def in_use(packed_shapes: dict[str, list[int]], *, has_values: bool) -> Iterator[None]:
    """Around a load. One with values notes the shapes, and one without packs nothing."""
    dispatch = utils.dispatch_cpu_unquantized_gemm

    def pack_layer(layer: nn.Module, remove_weight: bool) -> None:
        weight = layer.weight
        if not isinstance(weight, Tensor) or weight.is_meta or weight.dim() != 2:
            return dispatch(layer, remove_weight)  # type: ignore[no-any-return]
        form = f"{weight.dtype}{list(weight.shape)}"
        if has_values:
            packed = kernels.pack(weight.data)
            packed_shapes[form] = list(packed.shape)
        else:
            packed = torch.empty(packed_shapes[form], dtype=weight.dtype)
        dtype = weight.dtype if kernels.supports(weight.device, weight.dtype) else torch.float32
        matrix = kernels.Matrix(packed.detach(), weight.shape, None, dtype)
        layer.cpu_linear = _Product(matrix)  # type: ignore[assignment]
        if remove_weight:
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
        return None

    with replaced(utils, "dispatch_cpu_unquantized_gemm", pack_layer):
        yield
