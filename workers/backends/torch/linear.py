"""Matrix products with weights, in the fastest form that plain torch has for the device."""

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
