"""The sparse MLP of GraniteMoe, Mixtral and Qwen3-MoE, with this rank's shards of its experts."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from workers.backends.torch.config import ModelConfig
from workers.backends.torch.dispatch import TokenDispatcher
from workers.backends.torch.linear import Linear, swiglu
from workers.backends.torch.shard import Shard
from workers.backends.torch.weights import Weights

# Names differ by family, and between the hub and transformers 5's own format.
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.layer.weight", "router.weight")
_STACKED_GATE_UP = ("experts.gate_up_proj", "input_linear.weight")
_STACKED_DOWN = ("experts.down_proj", "output_linear.weight")
_GATE, _UP, _DOWN = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")

# Up to here, an accelerator's product takes about as long as reading its weights does.
FEW_TOKENS = 128


class SparseMoe:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        shard: Shard,
        layer: str,
        dispatcher: TokenDispatcher,
    ) -> None:
        stored = _Stored(config, weights, layer)
        self._router = weights.linear(f"{layer}.router", stored.router)
        gate_ups = [partial(stored.gate_up, index, shard.expert_width) for index in shard.experts]
        downs = [partial(stored.down, index, shard.expert_width) for index in shard.experts]
        self._fused = None
        if weights.device.type == "cpu":
            names = [f"{layer}.experts.{index}" for index in shard.experts]
            self._experts = [
                (weights.linear(f"{name}.gate_up", gate_up), weights.linear(f"{name}.down", down))
                for name, gate_up, down in zip(names, gate_ups, downs, strict=True)
            ]
        else:
            self._fused = _FusedExperts(
                weights.keep(
                    f"{layer}.gate_up", lambda: torch.stack([each() for each in gate_ups])
                ),
                weights.keep(f"{layer}.down", lambda: torch.stack([each().T for each in downs])),
            )
            self._experts = [(Linear(gate_up), Linear(down)) for gate_up, down in self._fused]
        self._own, self._dispatcher = shard.experts, dispatcher
        self._chosen, self._normalize = config.num_experts_per_tok, config.norm_topk_prob

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._dispatcher.run(hidden, self._route, self._compute)

    def _route(self, hidden: Tensor) -> Tensor:
        """Gates of shape (tokens, experts), which are 0 where an expert is not chosen."""
        shares = self._router(hidden).softmax(dim=1, dtype=torch.float32)
        best, experts = shares.topk(self._chosen, dim=1)
        if self._normalize:
            best /= best.sum(dim=1, keepdim=True)
        return shares.zero_().scatter_(1, experts, best).to(hidden.dtype)

    def _compute(self, hidden: Tensor, gates: Tensor) -> Tensor:
        """This rank's term of the output. Each expert runs once, on the tokens that chose it."""
        gates = gates[:, self._own.start : self._own.stop]
        if self._fused and len(hidden) <= FEW_TOKENS:
            return self._fused(hidden, gates)
        gates = gates.T
        chosen = gates != 0
        # This waits for the device: the routing decides the size of each product.
        experts, tokens = chosen.nonzero(as_tuple=True)
        counts = chosen.sum(dim=1).tolist()
        factors = gates[experts, tokens, None].split_with_sizes(counts)
        output = hidden.new_zeros(hidden.shape)
        for (gate_up, down), rows, factor in zip(
            self._experts, tokens.split_with_sizes(counts), factors, strict=True
        ):
            if len(rows):
                result = down(swiglu(gate_up(hidden.index_select(0, rows))))
                output.index_add_(0, rows, result.mul_(factor))
        return output


class _FusedExperts:
    """A rank's experts as one wide MLP. It runs them all, so the host need not know the routing."""

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        """Each has the experts on its first axis. Their down matrices are transposed."""
        self._gate_up, self._down = gate_up, down

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._gate_up, self._down.mT, strict=True)

    def __call__(self, hidden: Tensor, gates: Tensor) -> Tensor:
        factors = gates.reshape(-1, 1)
        inner = swiglu((hidden @ self._gate_up.flatten(0, 1).T).view(len(factors), -1))
        # An expert that was not chosen may overflow, and a factor of 0 would make a NaN of that.
        inner.mul_(factors).masked_fill_(factors == 0, 0)
        return inner.view(len(hidden), -1) @ self._down.flatten(0, 1)


def fused_experts_bytes(config: ModelConfig, shard: Shard) -> int:
    """The most that an accelerator holds while it runs all experts at once, in float32."""
    widths = len(shard.experts) * len(shard.expert_width) if config.sparse_layers else 0
    return 4 * FEW_TOKENS * 3 * widths


class _Stored:
    """A layer's experts in the checkpoint: tensors for each, or two that stack them all."""

    def __init__(self, config: ModelConfig, weights: Weights, layer: str) -> None:
        self._weights, self._layer = weights, layer
        self._count, self._width = config.num_local_experts, config.expert_width
        self._hidden = config.hidden_size

    def router(self) -> Tensor:
        name = self._weights.first_of(self._names(*_ROUTERS))
        return self._weights.read_matrix(name, self._count, self._hidden)

    def gate_up(self, index: int, own: range) -> Tensor:
        """The `own` part of an expert's width, with its gate and up matrices as one."""
        read, width, hidden = self._weights.read_matrix, self._width, self._hidden
        if name := self._stacked(_STACKED_GATE_UP):
            one, up_rows = range(index, index + 1), range(width + own.start, width + own.stop)
            shape = self._count, 2 * width, hidden
            return torch.cat([read(name, *shape, part=[one, rows])[0] for rows in (own, up_rows)])
        names = (self._single(index, each) for each in (_GATE, _UP))
        return torch.cat([read(name, width, hidden, part=[own]) for name in names])

    def down(self, index: int, own: range) -> Tensor:
        read, shape = self._weights.read_matrix, (self._hidden, self._width)
        part = [range(self._hidden), own]
        if name := self._stacked(_STACKED_DOWN):
            return read(name, self._count, *shape, part=[range(index, index + 1), *part])[0]
        return read(self._single(index, _DOWN), *shape, part=part)

    def _stacked(self, endings: tuple[str, ...]) -> str:
        """Empty if each expert has tensors of its own."""
        if any(name in self._weights for name in self._names(*_STACKED_GATE_UP, *_STACKED_DOWN)):
            return self._weights.first_of(self._names(*endings))
        return ""

    def _single(self, index: int, matrices: tuple[str, ...]) -> str:
        return self._weights.first_of(
            self._names(*(f"experts.{index}.{each}.weight" for each in matrices))
        )

    def _names(self, *endings: str) -> list[str]:
        return [f"{self._layer}.{block}.{ending}" for block in _BLOCKS for ending in endings]
