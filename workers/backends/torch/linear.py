"""Matrix products in the fastest form that plain torch has for the device, and their glue."""

import torch
from torch import Tensor
from torch.nn import functional


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # For a few rows, the cpu's usual product spends most of its time rearranging the weight.
        # oneDNN can do that once, here.
        self._packed = (
            weight.is_cpu
            and weight.dtype == torch.float32
            and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
            and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        )
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight) if self._packed else weight
        self._bias = bias

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return functional.linear(rows, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, self._weight, self._bias, "none", [], ""
        )
        return product


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return functional.silu(gate).mul_(up)


def padded(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Contiguous, with zeros after it up to `length`: a collective needs one shape on all ranks."""
    if missing := length - tensor.shape[dim]:
        tensor = functional.pad(tensor, (0, 0) * (tensor.dim() - 1 - dim) + (0, missing))
    return tensor.contiguous()
