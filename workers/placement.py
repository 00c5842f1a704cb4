"""A worker's rank in its mesh and on its node, and its device."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Placement:
    rank: int  # in its mesh: the ranks that share a torch.distributed world
    world_size: int
    # Among all of this node's workers, which may belong to several meshes.
    local_rank: int
    local_world_size: int
    device_id: int
