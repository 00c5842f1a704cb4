"""Which part of a model's weights each rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

from stepring.v1.worker_pb2 import Spec
from workers.backends.torch.config import ModelConfig
from workers.distributed.groups import Group, Groups


class Heads(NamedTuple):
    """Each of these KV heads serves the same number of these query heads."""

    queries: range
    kv: range


@dataclass(frozen=True, slots=True)
class Shard:
    heads: Heads
    mlp_width: range
    vocabulary: range
    experts: range
    expert_width: range

    @classmethod
    def of(cls, config: ModelConfig, groups: Groups) -> Self:
        def own(count: int, group: Group) -> range:
            return split(range(count), group.size)[group.index]

        heads = split_heads(config.num_attention_heads, config.kv_heads, groups.tp.size)
        return cls(
            heads=heads[groups.tp.index],
            mlp_width=own(config.intermediate_size, groups.tp),
            vocabulary=own(config.vocab_size, groups.dp),
            experts=own(config.num_local_experts, groups.ep),
            expert_width=own(config.expert_width, groups.etp),
        )


def unsplittable(config: ModelConfig, spec: Spec) -> Iterator[str]:
    """A problem for each size that would leave a rank with an empty shard."""
    for flags, ranks, count, what in (
        ("--tp", spec.tp, config.num_attention_heads, "attention heads"),
        ("--tp", spec.tp, config.intermediate_size, "rows of an MLP"),
        ("--tp or --cp", spec.tp * spec.cp, config.vocab_size, "token ids"),
        ("--ep", spec.ep, config.num_local_experts, "experts"),
        ("--etp", spec.etp, config.expert_width, "rows of an expert"),
    ):
        if ranks > max(count, 1):
            yield f"{ranks} ranks cannot share the model's {count} {what}. Lower {flags}"


def split(whole: range, parts: int) -> list[range]:
    """Consecutive runs whose lengths differ by one at most, the longer ones first."""
    length, longer = divmod(len(whole), parts)
    edges = (part * length + min(part, longer) for part in range(parts + 1))
    return [whole[start:end] for start, end in pairwise(edges)]


def split_heads(heads: int, kv_heads: int, tp: int) -> list[Heads]:
    """By rank. A KV head is replicated only if there are more ranks than KV heads.

    Evening out the query heads instead would cut through KV heads, and cost KV capacity.
    """
    sharing = heads // kv_heads
    if tp <= kv_heads:
        return [Heads(scaled(kv, sharing), kv) for kv in split(range(kv_heads), tp)]
    return [
        Heads(queries, kv)
        for kv, ranks in zip(
            split(range(kv_heads), kv_heads), split(range(tp), kv_heads), strict=True
        )
        for queries in split(scaled(kv, sharing), len(ranks))
    ]


def scaled(items: range, size: int) -> range:
    """The elements of consecutive items that have `size` elements each."""
    return range(items.start * size, items.stop * size)
