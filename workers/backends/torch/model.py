"""The decoder that Llama, Mistral, Qwen2 and Qwen3 have in common."""

import torch
from torch import Tensor

from workers.backends.torch.attention import Attention, Plan
from workers.backends.torch.batch import Batch
from workers.backends.torch.config import ModelConfig
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.linear import Linear
from workers.backends.torch.rope import Rope, rotate
from workers.backends.torch.weights import Weights
from workers.sequence import Row

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Norm:
    def __init__(self, config: ModelConfig, weight: Tensor) -> None:
        self._weight, self._epsilon = weight, config.rms_norm_eps

    def __call__(self, hidden: Tensor) -> Tensor:
        return torch.rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


class SelfAttention:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        self._heads, self._kv_heads, self._size = heads, kv_heads, size
        hidden = config.hidden_size
        outputs = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self._qkv = _fused(weights, name, hidden, outputs, config.has_qkv_bias)
        self._out = _fused(weights, name, heads * size, {"o_proj": hidden}, config.has_output_bias)
        self._epsilon = config.rms_norm_eps
        self._qk_gain = None
        if config.has_qk_norm:
            query, key = (weights.read(f"{name}.{part}_norm.weight", size) for part in "qk")
            self._qk_gain = torch.cat([query.expand(heads, size), key.expand(kv_heads, size)])

    def __call__(
        self, hidden: Tensor, turns: tuple[Tensor, Tensor], slots: Tensor, plan: Plan, cache: Tensor
    ) -> Tensor:
        qkv = self._qkv(hidden).view(hidden.shape[0], -1, self._size)
        qk = qkv[:, : self._heads + self._kv_heads]
        if self._qk_gain is not None:
            qk.copy_(torch.rms_norm(qk, (self._size,), None, self._epsilon) * self._qk_gain)
        rotate(qk, turns)
        cache.index_copy_(0, slots, qkv[:, self._heads :])
        return self._out(plan.attend(qkv[:, : self._heads], cache))


class Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.has_mlp_bias
        self._gate_up = _fused(weights, name, hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self._down = _fused(weights, name, inner, {"down_proj": hidden}, bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_up(hidden).chunk(2, dim=1)
        return self._down(torch.nn.functional.silu(gate).mul_(up))


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.window = config.windows[index]
        self.attention_norm, self.mlp_norm = (
            Norm(config, weights.read(f"{name}.{part}_layernorm.weight", config.hidden_size))
            for part in ("input", "post_attention")
        )
        self.attention = SelfAttention(config, weights, f"{name}.self_attn")
        self.mlp = Mlp(config, weights, f"{name}.mlp")


class Model:
    def __init__(self, config: ModelConfig, weights: Weights, attention: Attention) -> None:
        self._dtype, self._attention = weights.dtype, attention
        self._rope = Rope(config.rope_parameters, config.head_size, weights.device)
        # The head comes first, while there is most room for the copies that loading it takes.
        embedding, head = _vocabulary_names(config, weights)
        matrix = weights.read(head, config.vocab_size, config.hidden_size)
        self._head = Linear(matrix)
        if embedding != head or weights.device.type == "cpu":  # where the head may be repacked
            del matrix
            matrix = weights.read(embedding, config.vocab_size, config.hidden_size, widen=False)
        self._embedding = matrix
        self._norm = Norm(config, weights.read("model.norm.weight", config.hidden_size))
        self._layers = []
        count = config.num_hidden_layers
        for index in range(count):
            self._layers.append(Layer(config, weights, index))
            if 4 * (index + 1) // count > 4 * index // count:
                print(f"loaded {index + 1} of {count} layers", flush=True)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, token_ids).to(self._dtype)

    def run_layers(self, hidden: Tensor, rows: list[Row], batch: Batch, kv: KvCache) -> None:
        """Updates `hidden` in place, and writes the rows' KV."""
        turns = self._rope.turns(batch.positions, self._dtype)
        windows = {layer.window for layer in self._layers}
        plans = {window: Plan(self._attention, rows, window) for window in windows}
        for layer, cache in zip(self._layers, kv.layers, strict=True):
            normed = layer.attention_norm(hidden)
            hidden += layer.attention(normed, turns, batch.slots, plans[layer.window], cache)
            hidden += layer.mlp(layer.mlp_norm(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


def weight_bytes(config: ModelConfig, weights: Weights) -> int:
    """The most that a Model will hold, known before any tensor is read."""
    embedding, head = _vocabulary_names(config, weights)
    twice = embedding == head and weights.device.type == "cpu"
    elements = weights.element_count() + twice * config.vocab_size * config.hidden_size
    return elements * weights.dtype.itemsize


def activation_bytes(config: ModelConfig, tokens: int) -> int:
    """The most that a layer holds at once. Counted in float32, which norms use in any case."""
    heads = 8 * config.num_attention_heads + 4 * config.kv_heads
    widest = max(heads * config.head_size, 3 * config.intermediate_size)
    return 4 * tokens * (5 * config.hidden_size + widest)


def _vocabulary_names(config: ModelConfig, weights: Weights) -> tuple[str, str]:
    """Of the embedding and the head. If they are tied, a checkpoint needs only one of them."""
    if config.tie_word_embeddings and _HEAD not in weights:
        return _EMBEDDING, _EMBEDDING
    if config.tie_word_embeddings and _EMBEDDING not in weights:
        return _HEAD, _HEAD
    return _EMBEDDING, _HEAD


def _fused(weights: Weights, name: str, inputs: int, outputs: dict[str, int], bias: bool) -> Linear:
    """One product for projections of the same input, with their outputs side by side."""

    def joined(kind: str, *tail: int) -> Tensor:
        return torch.cat([weights.read(f"{name}.{p}.{kind}", n, *tail) for p, n in outputs.items()])

    return Linear(joined("weight", inputs), joined("bias") if bias else None)
