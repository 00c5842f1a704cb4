"""Which source ranks give a target rank which heads of which tokens. Pure functions.

A rank holds a run of KV heads, for the tokens whose position is its pool modulo the pools.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stepring.v1.executor_pb2 import CODE_FAILED_PRECONDITION, KvInfo, KvLayout
from workers.transfer.errors import TransferError

CHUNK_BYTES = 2 << 20


@dataclass(frozen=True)
class Share:
    """What one source gives."""

    source: int
    heads: range
    whole_blocks: bool = False  # its blocks are the target's, byte for byte


def make_plan(sources: Sequence[KvInfo], target: KvInfo, spread: int = 0) -> list[Share]:
    """Each head of each of the target's tokens comes once. `spread` picks among replicas."""
    _require_same(sources[0], target, "layers", "head_dim", "dtype")
    if equal := [index for index, source in enumerate(sources) if _has_same_blocks(source, target)]:
        return [Share(equal[spread % len(equal)], heads_of(target.layout), whole_blocks=True)]
    if not (target.layout.axes and sources[0].layout.axes):
        why = "a backend keeps its KV layout opaque, so only equal blocks can be moved, but "
        _require_same(sources[0], target, "packing", "block_size", "kv_heads", "pools", why=why)
        raise TransferError(CODE_FAILED_PRECONDITION, f"{why}the sides' blocks differ")

    shares: list[Share] = []
    pools = pools_of(sources[0].layout)
    for pool in range(pools):
        if (pool - target.layout.pool) % math.gcd(pools, pools_of(target.layout)) == 0:
            held = {i: heads_of(s.layout) for i, s in enumerate(sources) if s.layout.pool == pool}
            shares += _cover(heads_of(target.layout), held, spread)
    return shares


def chunks(tokens: range, source: KvInfo, target: KvInfo) -> Iterator[range]:
    """Runs of the target's whole blocks that take about CHUNK_BYTES on either side."""
    per_token = max(kv.layout.block_bytes / kv.block_size for kv in (source, target))
    # A source reads whole blocks, and should not have to read one many times over.
    length = max(source.block_size, int(CHUNK_BYTES / per_token))
    step = max(1, length // target.block_size) * target.block_size
    return (tokens[start : start + step] for start in range(0, len(tokens), step))


def common_tokens(tokens: range, one: KvLayout, other: KvLayout) -> range:
    """Those of `tokens` that both ranks hold."""
    step = math.lcm(pools_of(one), pools_of(other))
    for token in tokens[:step]:
        if all(token % pools_of(each) == each.pool for each in (one, other)):
            return range(token, tokens.stop, step)
    return range(0)


def heads_of(layout: KvLayout) -> range:
    return range(layout.first_kv_head, layout.first_kv_head + layout.kv_heads)


def pools_of(layout: KvLayout) -> int:
    return layout.pools or 1


def _has_same_blocks(source: KvInfo, target: KvInfo) -> bool:
    return (source.block_size, source.layout) == (target.block_size, target.layout)


def _cover(wanted: range, held: dict[int, range], spread: int) -> Iterator[Share]:
    head = wanted.start
    while head < wanted.stop:
        if not (holders := [source for source, heads in held.items() if head in heads]):
            raise TransferError(CODE_FAILED_PRECONDITION, f"no prefill rank has KV head {head}")
        source = holders[spread % len(holders)]
        yield Share(source, range(head, head := min(held[source].stop, wanted.stop)))


def _require_same(source: KvInfo, target: KvInfo, *fields: str, why: str = "") -> None:
    for field in fields:
        theirs, ours = (
            getattr(kv if field == "block_size" else kv.layout, field) for kv in (source, target)
        )
        if theirs != ours:
            raise TransferError(
                CODE_FAILED_PRECONDITION,
                f"{why}the KV cache's {field} is {theirs or 'plain'} on the prefill side and "
                f"{ours or 'plain'} on the decode side",
            )
