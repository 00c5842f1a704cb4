"""The two halves of tensor parallelism: a product split by output feeds one split by input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workers.backends.torch.weights import Weights
from workers.distributed.groups import Group
from workers.lora.files import ModuleShape


class Span(NamedTuple):
    """An axis of a stored matrix, and this rank's part of it."""

    size: int
    own: range


class ColumnParallelLinear:
    """One product for projections of the same input, with this rank's outputs side by side."""

    def __init__(self, weights: Weights, outputs: dict[str, Span], inputs: int, bias: bool) -> None:
        def joined(read: Callable[..., Tensor], kind: str, *tail: int) -> Tensor:
            return torch.cat(
                [
                    read(f"{name}.{kind}", span.size, *tail, part=[span.own])
                    for name, span in outputs.items()
                ]
            )

        self._linear = weights.linear(
            next(iter(outputs)),
            partial(joined, weights.read_matrix, "weight", inputs),
            partial(joined, weights.read, "bias") if bias else None,
        )
        self._lora = weights.lora
        self._columns: list[tuple[str, slice]] = []
        end = 0
        for name, span in outputs.items():
            self._lora.register(name, ModuleShape(span.size, inputs), span.own, range(inputs))
            self._columns.append((name, slice(end, end := end + len(span.own))))

    def __call__(self, rows: Tensor) -> Tensor:
        return self._lora.adapt(rows, self._linear(rows), self._columns)


class RowParallelLinear:
    """Takes this rank's inputs, and gives every rank of the group the whole output."""

    def __init__(
        self, weights: Weights, name: str, outputs: int, inputs: Span, bias: bool, group: Group
    ) -> None:
        part = [range(outputs), inputs.own]
        self._linear = weights.linear(
            name,
            partial(weights.read_matrix, f"{name}.weight", outputs, inputs.size, part=part),
            partial(weights.read, f"{name}.bias", outputs) if bias and group.index == 0 else None,
        )
        self._group = group
        self._lora, self._columns = weights.lora, [(name, slice(None))]
        self._lora.register(name, ModuleShape(outputs, inputs.size), *part)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._group.all_reduce(self._lora.adapt(rows, self._linear(rows), self._columns))
