"""A worker's rank in its mesh and on its node, its device, and what outlives it."""

from dataclasses import dataclass, field

from workers.store import Store


@dataclass(frozen=True, slots=True)
class Placement:
    rank: int  # in its mesh: the ranks that share a torch.distributed world
    world_size: int
    # Among all of this node's workers, which may belong to several meshes.
    local_rank: int
    local_world_size: int
    device_id: int
    store: Store = field(default_factory=Store)
