"""The embedding and the head, split by token id over the ranks of a DP group."""

from functools import partial

import torch
from torch import Tensor

from workers import kernels
from workers.backends.torch.config import ModelConfig
from workers.backends.torch.linear import Linear, padded
from workers.backends.torch.shard import split
from workers.backends.torch.weights import Weights
from workers.distributed.groups import Group

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class ParallelVocabulary:
    def __init__(self, config: ModelConfig, weights: Weights, own: range, group: Group) -> None:
        self._own, self._group = own, group
        self._dtype = kernels.activation_dtype(weights.device, weights.dtype)
        self._widths = [len(part) for part in split(range(config.vocab_size), group.size)]
        shape = config.vocab_size, config.hidden_size
        embedding, head = _names(config, weights)
        read_head = partial(weights.read_matrix, head, *shape, part=[own])
        if weights.recall("vocabulary matrices", partial(matrix_count, config, weights)) == 1:
            self._embedding = weights.keep("embedding", read_head)
            self._head = Linear(self._embedding)
        else:
            self._head = weights.linear("head", read_head)
            read = partial(weights.read, embedding, *shape, part=[own], widen=False)
            self._embedding = weights.keep("embedding", read)

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._embedding.index_select(0, token_ids).to(self._dtype)
        wanted = token_ids - self._own.start
        held = wanted.clamp(0, len(self._own) - 1)
        rows = self._embedding.index_select(0, held).to(self._dtype)
        return self._group.all_reduce(rows.masked_fill_((held != wanted)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self._group.size == 1:
            return logits
        parts = self._group.all_gather(padded(logits, self._widths[0], dim=1))
        return torch.cat([part[:, :n] for part, n in zip(parts, self._widths, strict=True)], dim=1)


def matrix_count(config: ModelConfig, weights: Weights) -> int:
    """Tied matrices are one, except that the cpu's kernels repack the head."""
    embedding, head = _names(config, weights)
    return 1 if embedding == head and not kernels.supports(weights.device, weights.dtype) else 2


def _names(config: ModelConfig, weights: Weights) -> tuple[str, str]:
    """Of the embedding and the head. If they are tied, a checkpoint needs only one of them."""
    if config.tie_word_embeddings and _HEAD not in weights:
        return _EMBEDDING, _EMBEDDING
    if config.tie_word_embeddings and _EMBEDDING not in weights:
        return _HEAD, _HEAD
    return _EMBEDDING, _HEAD
