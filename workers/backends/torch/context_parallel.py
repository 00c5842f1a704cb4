"""Context and sequence parallelism: attention over KV that is spread by token over pools.

The ranks of the pools each project a part of a pass: cp divides its tokens, and sp its heads. They
gather those parts, and each rank stores its pool's keys and attends all queries to that pool alone.
Every result then goes back to the rank that its query came from, which weighs the pools' results by
their log-sum-exp. That gives the softmax over all keys, with no approximation.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch
from workers.backends.torch.kv_cache import KvShape
from workers.backends.torch.linear import padded
from workers.backends.torch.shard import Heads
from workers.distributed.groups import Groups
from workers.platform.tensors import upload
from workers.sequence import Row


class ContextParallelAttention(Attention):
    """Attention to one pool. Each head's output has its log-sum-exp as one more element."""

    def __init__(
        self, sources: list[Heads], kv: KvShape, groups: Groups, device: torch.device, scale: float
    ) -> None:
        """`sources` has the heads that each of the sp ranks projects."""
        queries = range(sources[0].queries.start, sources[-1].queries.stop)
        kv_heads = range(sources[0].kv.start, sources[-1].kv.stop)
        kv = replace(
            kv,
            first_kv_head=kv_heads.start,
            kv_heads=len(kv_heads),
            pools=groups.kv_pools.size,
            pool=groups.kv_pools.index,
        )
        super().__init__(len(queries), kv, device, scale)
        self.output_size, self.output_dtype = kv.head_size + 1, torch.float32
        self.holds_scores = True
        self.groups, self.sp = groups, len(sources)
        self.own_heads = len(sources[groups.tp.index % self.sp].queries)

        # Each source sends its query, key and value heads, padded to the widest source's.
        self.sent_heads = max(len(each.queries) + 2 * len(each.kv) for each in sources)
        places: dict[tuple[int, int], int] = {}
        for rank, each in enumerate(sources):
            parts = enumerate((each.queries, each.kv, each.kv))
            sent = [(kind, head) for kind, heads in parts for head in heads]
            places |= {key: rank * self.sent_heads + at for at, key in enumerate(sent)}
        self.gathered_order = torch.tensor([places[key] for key in sorted(places)], device=device)
        # And gets back its query heads, padded likewise.
        most = max(len(each.queries) for each in sources)
        returned = [min(each.queries[0] + i, queries[-1]) for each in sources for i in range(most)]
        self.returned_order = torch.tensor(returned, device=device) - queries.start

    def mix(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        # torch has no public attention kernel that gives the log-sum-exp.
        scores = (queries.float() * self.scale) @ keys.float().mT
        if mask is not None:
            scores.masked_fill_(~mask, -math.inf)
        best = scores.amax(dim=-1, keepdim=True)
        total = scores.sub_(best).exp_().sum(dim=-1, keepdim=True)
        # A query may see no key of this pool. Then it has read a slot that may hold anything.
        blind = best == -math.inf
        mixed = (scores @ values.float()).div_(total).masked_fill_(blind, 0)
        return torch.cat([mixed, (best + total.log()).masked_fill_(blind, -math.inf)], dim=-1)

    def scratch_bytes(self, tokens: int, rows: int, max_length: int) -> int:
        # In float32: two copies of the gathered heads, and five of the returned ones.
        heads = 2 * self.sp * self.sent_heads + 5 * len(self.returned_order)
        exchanged = 4 * (tokens + self.groups.cp.size) * heads * self.output_size
        return exchanged + super().scratch_bytes(tokens, rows, max_length)


class ContextParallelBatch(Batch):
    """The cp ranks take equal runs of the tokens, with padding after the last."""

    def __init__(
        self, rows: list[Row], attention: ContextParallelAttention, windows: set[int | None]
    ) -> None:
        super().__init__(rows, attention, windows)
        self._attention, self._cp = attention, attention.groups.cp
        self._each = math.ceil(len(self.token_ids) / self._cp.size)
        self._first = self._cp.index * self._each
        positions = np.concatenate([row.sequence.computed + np.arange(row.count) for row in rows])
        stored = np.flatnonzero(positions % attention.kv.pools == attention.kv.pool)
        self._stored = upload(stored, attention.device)

    @cached_property
    def _stored_slots(self) -> Tensor:
        """Not before `apply_feedback` has changed them."""
        return self._slot_mapping.index_select(0, self._stored)

    def own(self, by_token: Tensor) -> Tensor:
        return padded(by_token[self._first :][: self._each], self._each)

    def attend(self, qkv: Tensor, window: int | None, cache: Tensor) -> Tensor:
        qkv = self._gather(qkv)
        cache.index_copy_(0, self._stored_slots, qkv[self._stored, self._heads :].to(cache.dtype))
        return self._merge(self._plans[window].attend(qkv[:, : self._heads], cache)).to(qkv.dtype)

    def rows_at(self, hidden: Tensor, offsets: Tensor) -> Tensor:
        wanted = offsets - self._first
        held = wanted.clamp(0, self._each - 1)
        return self._cp.all_reduce(
            hidden.index_select(0, held).masked_fill_((held != wanted)[:, None], 0)
        )

    def _gather(self, qkv: Tensor) -> Tensor:
        """From this rank's tokens and heads to all of them."""
        attention, size = self._attention, qkv.shape[2]
        parts = attention.groups.kv_pools.all_gather(padded(qkv, attention.sent_heads, dim=1))
        parts = parts.view(self._cp.size, attention.sp, self._each, -1, size).transpose(1, 2)
        by_token = parts.reshape(self._cp.size * self._each, -1, size)[: len(self.token_ids)]
        return by_token.index_select(1, attention.gathered_order)

    def _merge(self, results: Tensor) -> Tensor:
        """From all tokens and heads in this pool to this rank's tokens and heads in all pools."""
        attention, size = self._attention, self._attention.output_size
        results = results.view(-1, self._heads, size).index_select(1, attention.returned_order)
        parts = padded(results, self._cp.size * self._each)
        parts = parts.view(self._cp.size, self._each, attention.sp, -1, size).transpose(1, 2)
        by_pool = attention.groups.kv_pools.all_to_all(parts.flatten(0, 1).contiguous())
        by_pool = by_pool[:, :, : attention.own_heads]
        return (by_pool[..., :-1] * by_pool[..., -1:].softmax(dim=0)).sum(dim=0).flatten(1)
