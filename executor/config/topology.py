"""From parallel sizes to ranks, devices and groups. Pure functions.

A rank is ((dp_group * pp + stage) * cp + cp_rank) * tp + tp_rank, and nodes take equal runs of
ranks in order.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from executor.errors import ConfigError

SIZES = ("tp", "dp", "pp", "cp", "sp", "ep", "etp")
MAX_SIZE = 1024
MAX_WORKERS_ON_A_NODE = 64
WORLDS_TO_TRY = 16

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Shape:
    """The model's numbers that limit a layout. 0 if it has none, or does not say."""

    heads: int = 0
    experts: int = 0
    expert_width: int = 0
    layers: int = 0


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dp: int = 1
    cp: int = 1
    sp: int = 1
    ep: int | None = None
    etp: int | None = None
    nodes: int = 1
    # One node's, the same on each, or else all nodes' in rank order.
    device_ids: tuple[int, ...] | None = None
    pp: int = 1

    @property
    def group_size(self) -> int:
        return self.tp * self.cp * self.pp

    @property
    def world(self) -> int:
        return self.dp * self.group_size

    @property
    def expert_ranks(self) -> int:
        """Those that have the same layers, in all DP groups."""
        return self.world // self.pp


@dataclass(frozen=True)
class RankInfo:
    """One worker's place."""

    rank: int
    node: int
    local_rank: int
    device_id: int
    dp_group: int


@dataclass(frozen=True)
class Topology:
    sizes: dict[str, int]
    rank_infos: tuple[RankInfo, ...]
    # By kind. The groups of a kind have every rank once, and a rank's place in one is its shard.
    groups: dict[str, tuple[Ranks, ...]]
    # The ranks that share a torch.distributed world: each DP group, or all if experts span them.
    meshes: tuple[Ranks, ...]

    @property
    def nodes(self) -> int:
        return self.rank_infos[-1].node + 1

    @property
    def lockstep(self) -> bool:
        """Whether all DP groups must enter every forward pass."""
        return len(self.meshes) < self.sizes["dp"]

    def by_mesh(self, node: int) -> dict[int, list[RankInfo]]:
        """A node's ranks, under the index of their mesh."""
        ranks = groupby(self.on_node(node), lambda each: self.mesh_of(each.rank))
        return {mesh: list(same) for mesh, same in ranks}

    def mesh_of(self, rank: int) -> int:
        return rank // len(self.meshes[0])

    def on_node(self, node: int) -> tuple[RankInfo, ...]:
        return tuple(rank_info for rank_info in self.rank_infos if rank_info.node == node)


def make_topology(layout: Layout, shape: Shape | None) -> Topology:
    """Without a shape, the rules that depend on the model are left out."""
    if broken := list(broken_rules(layout, shape)):
        raise ConfigError(*broken[:-1], f"{broken[-1]}. {_advice(layout, shape)}")
    ep, etp = _expert_sizes(layout, shape)
    tp, world, group_size = layout.tp, layout.world, layout.group_size
    per_node, width = world // layout.nodes, tp * layout.cp
    ids = layout.device_ids or tuple(range(per_node))

    def along(size: int, stride: int) -> tuple[Ranks, ...]:
        firsts = (rank for rank in range(world) if rank // stride % size == 0)
        return tuple(tuple(range(first, first + size * stride, stride)) for first in firsts)

    def in_each_stage(size: int, stride: int) -> tuple[Ranks, ...]:
        """Like `along`, among the ranks that have the same layers."""
        ranks = sorted(range(world), key=lambda rank: rank // width % layout.pp)
        return tuple(sorted(tuple(ranks[at] for at in each) for each in along(size, stride)))

    return Topology(
        sizes={name: getattr(layout, name) for name in SIZES} | {"ep": ep, "etp": etp},
        rank_infos=tuple(
            RankInfo(rank, *divmod(rank, per_node), ids[rank % len(ids)], rank // group_size)
            for rank in range(world)
        ),
        groups={
            "tp": along(tp, 1),
            "cp": along(layout.cp, tp),
            "pp": along(layout.pp, width),
            "dp": along(group_size, 1),
            "etp": in_each_stage(etp, 1),
            "ep": in_each_stage(ep, etp),
        },
        meshes=along(world if ep * etp > 1 else group_size, 1),
    )


def broken_rules(layout: Layout, shape: Shape | None) -> Iterator[str]:
    tp, world, nodes = layout.tp, layout.world, layout.nodes
    ranks = _ranks(layout)
    per_node, spare = divmod(world, nodes)
    if layout.sp not in (1, tp):
        yield f"sp {layout.sp} must be 1 or equal tp, which is {tp}"
    if spare:
        yield f"the ranks ({ranks}) must divide evenly among the {nodes} nodes"
    elif per_node > MAX_WORKERS_ON_A_NODE:
        yield f"a node runs at most {MAX_WORKERS_ON_A_NODE} ranks, not {per_node} ({ranks})"
    else:
        if per_node % layout.group_size and layout.group_size % per_node:
            factors = "pp x cp x tp" if layout.pp > 1 else "cp x tp"
            yield (
                f"a DP group of {layout.group_size} ranks ({factors}) must fit in one node or span "
                f"whole nodes, and each node has {per_node}"
            )
        yield from _device_rules(layout.device_ids, per_node, world, ranks)
    if shape and 0 < shape.heads < tp:
        yield f"tp {tp} must not pass the model's {shape.heads} attention heads"
    if shape and 0 < shape.layers < layout.pp:
        yield f"pp {layout.pp} must not pass the model's {shape.layers} layers"
    yield from _expert_rules(layout, shape)


def nearest(layout: Layout, shape: Shape | None) -> Layout | None:
    """The working layout that changes the fewest sizes, and those by the smallest factor."""
    ranked = sorted(_candidates(layout, shape), key=partial(_distance, layout, shape))
    return next((each for each in ranked if not any(broken_rules(each, shape))), None)


def _expert_rules(layout: Layout, shape: Shape | None) -> Iterator[str]:
    ep, etp = _expert_sizes(layout, shape)
    if not _has_experts(layout, shape):
        if ep * etp > 1:
            yield f"ep {ep} and etp {etp} must both be 1, since the model has no experts"
    elif ep * etp != layout.expert_ranks:
        ranks = "ranks in a stage" if layout.pp > 1 else "ranks"
        yield (
            f"ep {ep} x etp {etp} must equal the number of {ranks} "
            f"({_ranks(replace(layout, pp=1))})"
        )
    elif shape and ep > shape.experts:
        yield f"ep {ep} must not pass the model's {shape.experts} experts"
    elif shape and 0 < shape.expert_width < etp:
        yield f"etp {etp} must not pass an expert's width of {shape.expert_width}"


def _distance(layout: Layout, shape: Shape | None, other: Layout) -> tuple[float, ...]:
    """Among equals, one with as many ranks wins, and then one that keeps what the user chose."""
    filled = dict(zip(("ep", "etp"), _expert_sizes(layout, shape), strict=True))
    changed = _changes(layout, other)
    factors = (new / filled.get(name, getattr(layout, name)) for name, new in changed.items())
    stretch = round(sum(abs(math.log(each)) for each in factors), 6)
    chosen = sum((getattr(layout, name) or 1) > 1 for name in changed)
    return len(changed), stretch, other.world != layout.world, chosen


def _ranks(layout: Layout) -> str:
    stages = f" x pp {layout.pp}" if layout.pp > 1 else ""
    return f"dp {layout.dp}{stages} x cp {layout.cp} x tp {layout.tp} = {layout.world}"


def _device_rules(ids: Ranks | None, per_node: int, world: int, ranks: str) -> Iterator[str]:
    if ids is None:
        return
    if len(ids) not in (per_node, world):
        yield (
            f"device_ids {list(ids)} must name one device for each of a node's {per_node} "
            f"ranks ({ranks})"
        )
    elif any(len(set(ids[at : at + per_node])) < per_node for at in range(0, len(ids), per_node)):
        yield f"device_ids {list(ids)} must not name a node's device twice"


def _has_experts(layout: Layout, shape: Shape | None) -> bool:
    return shape.experts > 0 if shape else (layout.ep or 1) * (layout.etp or 1) > 1


def _expert_sizes(layout: Layout, shape: Shape | None) -> tuple[int, int]:
    if not _has_experts(layout, shape):
        return layout.ep or 1, layout.etp or 1
    ep = layout.ep or max(1, layout.expert_ranks // (layout.etp or 1))
    return ep, layout.etp or max(1, layout.expert_ranks // ep)


def _candidates(layout: Layout, shape: Shape | None) -> Iterator[Layout]:
    every = range(layout.nodes, layout.nodes * MAX_WORKERS_ON_A_NODE + 1, layout.nodes)
    near = sorted(every, key=lambda world: abs(world - layout.world))[:WORLDS_TO_TRY]
    worlds = {*near, layout.nodes}
    if ids := layout.device_ids:
        worlds = {len(ids), len(ids) * layout.nodes}
    for world in sorted(worlds & set(every)):
        # Not every backend has stages, so they are offered only to one who has asked for some.
        for pp in _divisors(world) if layout.pp > 1 else [1]:
            if pp <= MAX_SIZE:
                yield from _stage_candidates(replace(layout, pp=pp), shape, world // pp)


def _stage_candidates(layout: Layout, shape: Shape | None, ranks: int) -> Iterator[Layout]:
    if (base := _with_nearest_experts(layout, shape, ranks)) is None:
        return
    for tp in _divisors(ranks):
        for cp, sp in itertools.product(_divisors(ranks // tp), {1, tp}):
            if max(tp, cp, dp := ranks // tp // cp) <= MAX_SIZE:
                yield replace(base, tp=tp, dp=dp, cp=cp, sp=sp)


def _with_nearest_experts(layout: Layout, shape: Shape | None, world: int) -> Layout | None:
    """The rules for experts depend only on a stage's ranks, so their sizes are chosen apart."""
    splits = [(ep, world // ep) for ep in _divisors(world)] + [(1, 1)]
    # A size that the user left unset stays so, if that can work.
    experts = splits + [(layout.ep and ep, layout.etp and etp) for ep, etp in splits]
    options = (
        replace(layout, tp=world, dp=1, cp=1, ep=ep, etp=etp)
        for ep, etp in experts
        if max(ep or 1, etp or 1) <= MAX_SIZE
    )
    working = (each for each in options if not any(_expert_rules(each, shape)))
    return min(working, key=partial(_distance, layout, shape), default=None)


def _divisors(number: int) -> list[int]:
    return [each for each in range(number, 0, -1) if number % each == 0]


def _changes(old: Layout, new: Layout) -> dict[str, int]:
    return {name: getattr(new, name) for name in SIZES if getattr(new, name) != getattr(old, name)}


def _advice(layout: Layout, shape: Shape | None) -> str:
    if (other := nearest(layout, shape)) is None:
        return "No sizes near these work; change --nodes or --device-ids"
    flags = " ".join(f"--{name} {size}" for name, size in _changes(layout, other).items())
    return f"The nearest layout that works has {flags}"
