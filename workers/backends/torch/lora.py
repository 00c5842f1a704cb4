"""LoRA for the built-in model. A pass groups its tokens by adapter, as experts do.

An adapter is cut as its module is. Where outputs are split, a rank has all of A and its rows of B.
Where inputs are split, it has its columns of A and all of B, and the module's own sum over the
ranks completes both products. So adapters need no collective.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stepring.v1.lora_pb2 import LORA_OUTCOME_FAILED
from workers import kernels
from workers.lora.errors import AdapterError
from workers.lora.files import AdapterWeights, LoraMatrices, ModuleShape
from workers.lora.slots import LoraSlots
from workers.platform.device import set_device
from workers.platform.memory import format_bytes
from workers.platform.tensors import to_device
from workers.sequence import Row

LoraModules = dict[str, LoraMatrices]


class TorchLoraSlots(LoraSlots[LoraModules]):
    def __init__(self, device: torch.device) -> None:
        self.modules: dict[str, ModuleShape] = {}
        self.room = 0  # bytes of the device that are left for adapters
        # The adapters of this pass, each with its tokens, or with None if it has all.
        self.in_pass: list[tuple[LoraModules, Tensor | None]] = []
        self._device = device
        self._cuts: dict[str, tuple[slice, slice]] = {}

    def register(self, module: str, shape: ModuleShape, outputs: range, inputs: range) -> None:
        """The ranges are this rank's part of the module."""
        self.modules[module] = shape
        self._cuts[module] = slice(outputs.start, outputs.stop), slice(inputs.start, inputs.stop)

    def prepare(self, adapter: AdapterWeights) -> LoraModules:
        own = {}
        for module, (a, b) in adapter.deltas.items():
            outputs, inputs = self._cuts[module]
            dtype = kernels.activation_dtype(self._device, a.dtype)
            own[module] = LoraMatrices(a[:, inputs].to(dtype), b[outputs].to(dtype))
        if (size := _bytes(own)) > self.room:
            raise AdapterError(
                LORA_OUTCOME_FAILED,
                f"the adapter needs {format_bytes(size)} on {self._device}, where "
                f"{format_bytes(max(self.room, 0))} is left beside the model and its KV. "
                "Unload another, or lower --memory-fraction",
            )
        set_device(self._device.type, self._device.index)
        return {
            module: LoraMatrices(*(half.contiguous().to(self._device, copy=True) for half in delta))
            for module, delta in own.items()
        }

    def add(self, weights: LoraModules) -> None:
        self.room -= _bytes(weights)

    def remove(self, weights: LoraModules) -> None:
        self.room += _bytes(weights)
        self.in_pass = []

    def begin_pass(self, rows: list[Row], own: Callable[[Tensor], Tensor]) -> None:
        """`own` is the batch's."""
        self.in_pass = []
        adapters = [row.sequence.adapter for row in rows]
        if not any(adapters):
            return
        # 0 is the base model, and so also the padding that `own` adds.
        numbers = {adapter: n for n, adapter in enumerate(dict.fromkeys([None, *adapters]))}
        by_row = torch.tensor([numbers[adapter] for adapter in adapters])
        by_token = own(by_row.repeat_interleave(torch.tensor([row.count for row in rows])))
        counts = by_token.bincount(minlength=len(numbers)).tolist()
        groups = to_device(by_token.argsort(stable=True), self._device).split_with_sizes(counts)
        for adapter, tokens in zip(numbers, groups, strict=True):
            if adapter and len(tokens):
                everyone = len(tokens) == len(by_token)
                self.in_pass.append((adapter.weights, None if everyone else tokens))

    def adapt(self, rows: Tensor, product: Tensor, columns: list[tuple[str, slice]]) -> Tensor:
        """Adds the adapters' terms to `product`, which has each module in those columns."""
        for deltas, tokens in self.in_pass:
            if changed := [(deltas[name], at) for name, at in columns if name in deltas]:
                inputs = rows if tokens is None else rows.index_select(0, tokens)
                for (a, b), at in changed:
                    if tokens is None:
                        product[:, at].addmm_(inputs @ a.T, b.T)
                    else:
                        product[:, at].index_add_(0, tokens, inputs @ a.T @ b.T)
        return product


def _bytes(deltas: LoraModules) -> int:
    return sum(half.nbytes for delta in deltas.values() for half in delta)
