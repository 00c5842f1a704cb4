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
        linear = partial(Linear, dtype=weights.dtype)
        self._router = linear(stored.router())
        experts = (stored.expert(index, shard.expert_width) for index in shard.experts)
        self._fused = (
            None if weights.device.type == "cpu" else _FusedExperts(experts, len(shard.experts))
        )
        self._experts = [tuple(map(linear, expert)) for expert in self._fused or experts]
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

    def __init__(self, experts: Iterator[tuple[Tensor, Tensor]], count: int) -> None:
        for index, (gate_up, down) in enumerate(experts):
            if not index:
                self._gate_up = gate_up.new_empty(count, *gate_up.shape)
                self._down = down.new_empty(count, *down.T.shape)
            self._gate_up[index], self._down[index] = gate_up, down.T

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

    def expert(self, index: int, own: range) -> tuple[Tensor, Tensor]:
        """The `own` part of its width: the gate and up matrices as one, and the down matrix."""
        weights, count, width, hidden = self._weights, self._count, self._width, self._hidden
        stacked = self._names(*_STACKED_GATE_UP, *_STACKED_DOWN)
        if any(name in weights for name in stacked):
            gate_up = weights.first_of(self._names(*_STACKED_GATE_UP))
            down = weights.first_of(self._names(*_STACKED_DOWN))
            one, up_rows = range(index, index + 1), range(width + own.start, width + own.stop)
            halves = [
                weights.read_matrix(gate_up, count, 2 * width, hidden, part=[one, rows])[0]
                for rows in (own, up_rows)
            ]
            part = [one, range(hidden), own]
            return torch.cat(halves), weights.read_matrix(down, count, hidden, width, part=part)[0]

        gate, up, down = (
            weights.first_of(self._names(*(f"experts.{index}.{each}.weight" for each in names)))
            for names in (_GATE, _UP, _DOWN)
        )
        halves = [weights.read_matrix(name, width, hidden, part=[own]) for name in (gate, up)]
        return torch.cat(halves), weights.read_matrix(
            down, hidden, width, part=[range(hidden), own]
        )

    def _names(self, *endings: str) -> list[str]:
        return [f"{self._layer}.{block}.{ending}" for block in _BLOCKS for ending in endings]
