"""Which source ranks give a target rank which layers and heads of which tokens. Pure functions.

A rank holds a run of layers and a run of KV heads, for the tokens whose position is its pool modulo
the pools.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stepring.v1.executor_pb2 import CODE_FAILED_PRECONDITION, KvInfo, KvLayout
from workers.transfer.errors import TransferError

CHUNK_BYTES = 2 << 20
_OPAQUE = "a backend keeps its KV layout opaque, so it cannot be rearranged, but "


@dataclass(frozen=True)
class Share:
    """What one source gives."""

    source: int
    layers: range
    heads: range
    whole_blocks: bool = False  # its blocks hold those as the target's do, byte for byte


def make_plan(sources: Sequence[KvInfo], target: KvInfo, spread: int = 0) -> list[Share]:
    """All that the target holds comes once. `spread` picks among replicas."""
    shares: list[Share] = []
    held = {index: layers_of(source.layout) for index, source in enumerate(sources)}
    for holder, layers in _cover(layers_of(target.layout), held, 0, "KV of layer"):
        stage = {index: sources[index] for index in held if held[index] == held[holder]}
        shares += _plan_stage(stage, target, layers, spread)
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


def layers_of(layout: KvLayout) -> range:
    return range(layout.first_layer, layout.first_layer + (layout.layers or 1))


def heads_of(layout: KvLayout) -> range:
    return range(layout.first_kv_head, layout.first_kv_head + layout.kv_heads)


def pools_of(layout: KvLayout) -> int:
    return layout.pools or 1


def _plan_stage(
    sources: dict[int, KvInfo], target: KvInfo, layers: range, spread: int
) -> Iterator[Share]:
    """`sources` are the ranks of the pipeline stage that has these layers."""
    first, wanted = next(iter(sources.values())), heads_of(target.layout)
    _require_same(first, target, "head_dim", "dtype", "encoding")
    if equal := [index for index, source in sources.items() if _has_same_blocks(source, target)]:
        yield Share(equal[spread % len(equal)], layers, wanted, whole_blocks=True)
        return
    if is_opaque := not (first.layout.axes and target.layout.axes):
        _require_same_pieces(first, target)
    pools = pools_of(first.layout)
    for pool in range(pools):
        if (pool - target.layout.pool) % math.gcd(pools, pools_of(target.layout)) == 0:
            held = {i: heads_of(s.layout) for i, s in sources.items() if s.layout.pool == pool}
            for source, heads in _cover(wanted, held, spread, "KV head"):
                yield Share(source, layers, heads, whole_blocks=is_opaque)


def _has_same_blocks(source: KvInfo, target: KvInfo) -> bool:
    return (source.block_size, source.layout) == (target.block_size, target.layout)


def _require_same_pieces(source: KvInfo, target: KvInfo) -> None:
    """Opaque blocks can be cut only along their outer axes."""
    _require_same(source, target, "packing", "block_size", "pools", why=_OPAQUE)
    axes = target.layout.outer_axes
    if "layer" not in axes:
        _require_same(source, target, "layers", "first_layer", why=_OPAQUE)
    if "head" not in axes:
        _require_same(source, target, "kv_heads", why=_OPAQUE)
    if not axes or axes != source.layout.outer_axes:
        raise TransferError(CODE_FAILED_PRECONDITION, f"{_OPAQUE}the sides' blocks differ")


def _cover(
    wanted: range, held: dict[int, range], spread: int, what: str
) -> Iterator[tuple[int, range]]:
    """Runs that make up `wanted`, each with a source that holds it."""
    start = wanted.start
    while start < wanted.stop:
        if not (holders := [source for source, run in held.items() if start in run]):
            raise TransferError(CODE_FAILED_PRECONDITION, f"no prefill rank has {what} {start}")
        source = holders[spread % len(holders)]
        yield source, range(start, start := min(held[source].stop, wanted.stop))


def _require_same(source: KvInfo, target: KvInfo, *fields: str, why: str = "") -> None:
    for field in fields:
        theirs, ours = (
            getattr(kv if field == "block_size" else kv.layout, field) for kv in (source, target)
        )
        if theirs != ours:
            raise TransferError(
                CODE_FAILED_PRECONDITION,
                f"{why}the KV cache's {field} is {_shown(theirs)} on the prefill side and "
                f"{_shown(ours)} on the decode side",
            )


def _shown(value: object) -> object:
    return "plain" if value == "" else value
