"""The decoder that all the families have in common, as one rank holds it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workers import kernels
from workers.backends.torch.batch import Batch
from workers.backends.torch.config import ModelConfig
from workers.backends.torch.dispatch import TokenDispatcher
from workers.backends.torch.experts import SparseMoe
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.linear import add, norm, norm_heads, swiglu
from workers.backends.torch.projections import ColumnParallelLinear, RowParallelLinear, Span
from workers.backends.torch.rope import CosSin, RotaryEmbedding, rotate
from workers.backends.torch.shard import Shard, scaled
from workers.backends.torch.vocabulary import ParallelVocabulary
from workers.backends.torch.weights import Weights
from workers.distributed.groups import Group, Groups

_ALL = slice(None)
_LONGEST = math.sqrt(torch.finfo(torch.float32).max)


class Part(NamedTuple):
    """What an instance holds of the model: all of it, unless it is an edge or a cloud."""

    layers: Sequence[int]
    has_ends: bool = True  # the embedding and the head


class RmsNorm:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        self._weight = weights.keep(
            name, lambda: weights.read(f"{name}.weight", config.hidden_size)
        )
        self._epsilon = config.rms_norm_eps

    def __call__(self, hidden: Tensor) -> Tensor:
        return norm(hidden, self._weight, self._epsilon)


class SelfAttention:
    def __init__(
        self, config: ModelConfig, weights: Weights, shard: Shard, name: str, tp: Group
    ) -> None:
        hidden, size = config.hidden_size, config.head_size
        heads, kv_heads = map(len, shard.heads)
        self._rotated, self._size = heads + kv_heads, size
        queries = Span(config.num_attention_heads * size, scaled(shard.heads.queries, size))
        kv = Span(config.kv_heads * size, scaled(shard.heads.kv, size))
        outputs = {f"{name}.q_proj": queries, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv = ColumnParallelLinear(weights, outputs, hidden, config.has_qkv_bias)
        bias = config.has_output_bias
        self._out = RowParallelLinear(weights, f"{name}.o_proj", hidden, queries, bias, tp)
        self._epsilon = config.rms_norm_eps

        def read_gains() -> Tensor:
            query, key = (weights.read(f"{name}.{part}_norm.weight", size) for part in "qk")
            return torch.cat([query.expand(heads, size), key.expand(kv_heads, size)])

        self._qk_gain = weights.keep(f"{name}.norms", read_gains) if config.has_qk_norm else None

    def __call__(
        self, hidden: Tensor, cos_sin: CosSin, batch: Batch, window: int | None, cache: Tensor
    ) -> Tensor:
        qkv = self._qkv(hidden).view(hidden.shape[0], -1, self._size)
        qk = qkv[:, : self._rotated]
        if self._qk_gain is not None:
            norm_heads(qk, self._qk_gain, self._epsilon)
        rotate(qk, cos_sin)
        return self._out(batch.attend(qkv, window, cache))


class Mlp:
    def __init__(
        self, config: ModelConfig, weights: Weights, shard: Shard, name: str, tp: Group
    ) -> None:
        hidden, bias = config.hidden_size, config.has_mlp_bias
        inner = Span(config.intermediate_size, shard.mlp_width)
        outputs = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._gate_up = ColumnParallelLinear(weights, outputs, hidden, bias)
        self._down = RowParallelLinear(weights, f"{name}.down_proj", hidden, inner, bias, tp)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._down(swiglu(self._gate_up(hidden)))


class DecoderLayer:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        shard: Shard,
        index: int,
        tp: Group,
        dispatcher: TokenDispatcher,
    ) -> None:
        name = f"model.layers.{index}"
        self.window = config.windows[index]
        self.attention_norm = RmsNorm(config, weights, f"{name}.input_layernorm")
        self.attention = SelfAttention(config, weights, shard, f"{name}.self_attn", tp)
        self.mlp_norm = RmsNorm(config, weights, f"{name}.post_attention_layernorm")
        self.mlp = (
            SparseMoe(config, weights, shard, name, dispatcher)
            if index in config.sparse_layers
            else Mlp(config, weights, shard, f"{name}.mlp", tp)
        )


class Model:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        shard: Shard,
        groups: Groups,
        dispatcher: TokenDispatcher,
        part: Part,
    ) -> None:
        self._config, self._dtype = config, kernels.activation_dtype(weights.device, weights.dtype)
        self._rope = RotaryEmbedding(config.rope_parameters, config.head_size, weights.device)
        # The head comes first, while there is most room for the copies that loading it takes.
        if part.has_ends:
            self._vocabulary = ParallelVocabulary(config, weights, shard.vocabulary, groups.dp)
            self._norm = RmsNorm(config, weights, "model.norm")
        self._layers = []
        count = len(part.layers)
        for done, index in enumerate(part.layers):
            self._layers.append(DecoderLayer(config, weights, shard, index, groups.tp, dispatcher))
            if not weights.kept.found and 4 * (done + 1) // count > 4 * done // count:
                print(f"loaded {done + 1} of {count} layers", flush=True)

    def embed(self, batch: Batch) -> Tensor:
        hidden = batch.own(self._vocabulary.embed(batch.token_ids))
        return _times(hidden, self._config.embedding_multiplier)

    def cos_sin(self, batch: Batch) -> CosSin:
        return self._rope.cos_sin(batch.own(batch.positions), self._dtype)

    def run_layers(
        self, hidden: Tensor, cos_sin: CosSin, batch: Batch, kv: KvCache, run: slice = _ALL
    ) -> None:
        """Updates `hidden` in place, and writes the batch's KV. `run` picks from those held."""
        gain = self._config.residual_multiplier
        for layer, cache in zip(self._layers[run], kv.layers[run], strict=True):
            normed = layer.attention_norm(hidden)
            add(hidden, layer.attention(normed, cos_sin, batch, layer.window, cache), gain)
            add(hidden, layer.mlp(layer.mlp_norm(hidden)), gain)

    def run(self, batch: Batch, kv: KvCache) -> Tensor:
        """From the tokens to the last layer's hidden states."""
        hidden = self.embed(batch)
        self.run_layers(hidden, self.cos_sin(batch), batch, kv)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        normed = self._norm(hidden).masked_fill_(overflows_norm(hidden), math.nan)
        return _times(self._vocabulary.logits(normed), 1 / self._config.logits_scaling)


def overflows_norm(hidden: Tensor) -> Tensor:
    """A column of the rows whose squares add up to infinity. A norm hides that, and gives zeros."""
    length: Tensor = torch.linalg.vector_norm(hidden, dim=1, keepdim=True, dtype=torch.float32)
    return length > _LONGEST


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)
