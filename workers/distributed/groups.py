"""A mesh's process groups, and the collectives that gloo, NCCL and HCCL have in common."""

from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from stepring.v1.worker_pb2 import Spec
from workers.errors import ConfigError, WorkerError
from workers.placement import Placement
from workers.platform.process import calm_gloo_threads

COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# A peer may load for an hour. A stuck step is the daemon's to notice, much sooner.
TIMEOUT = timedelta(hours=2)

_KINDS = ("dp", "tp", "cp", "ep", "etp")

# torch 2.13 renames these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Group:
    """Ranks that call a collective together, with contiguous tensors of one shape.

    It outlives the process group behind it, so a layer may keep it. A group of one only computes.
    """

    def __init__(self, ranks: tuple[int, ...], own: int) -> None:
        self.ranks, self.size = ranks, len(ranks)
        self.index = ranks.index(own)  # this rank's place, which is also its shard's
        self.handle: dist.ProcessGroup | None = None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._connected())
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """In place, from the first rank."""
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[0], group=self._connected())
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty(self.size, *tensor.shape)
        _all_gather(gathered.view(-1), tensor.view(-1), group=self._connected())
        return gathered

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """The sum of every rank's `parts[self.index]`."""
        if self.size == 1:
            return parts[0]
        total = parts.new_empty(parts.shape[1:])
        _reduce_scatter(total.view(-1), parts.view(-1), group=self._connected())
        return total

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Every rank's `parts[self.index]`, along the first axis."""
        if self.size == 1:
            return parts
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self._connected())
        return received

    def _connected(self) -> dist.ProcessGroup:
        # To torch, no group means the whole world.
        if self.handle is None:
            raise WorkerError(f"the group of ranks {list(self.ranks)} is not connected")
        return self.handle


class Groups:
    """This rank's group of each kind. Kinds with the same ranks share one process group."""

    def __init__(self, spec: Spec, placement: Placement) -> None:
        rank, everyone = placement.rank, tuple(range(placement.world_size))
        partitions = [
            [tuple(group.ranks) for group in spec.groups[kind].groups]
            if kind in spec.groups
            else [(each,) for each in everyone]
            for kind in _KINDS
        ]
        # torch needs every rank to make every group, in the same order.
        self._all = sorted({ranks for each in partitions for ranks in each} | {everyone})
        self._own = {ranks: Group(ranks, rank) for ranks in self._all if rank in ranks}
        self._rendezvous: str | None = None
        self.mesh = self._own[everyone]
        # The mesh again, for tensors on the host: agreeing there does not wait for the devices.
        self.cpu_group = (
            Group(everyone, rank) if spec.dp > 1 and spec.device != "cpu" else self.mesh
        )
        self.dp, self.tp, self.cp, self.ep, self.etp = (
            next(self._own[ranks] for ranks in each if rank in ranks) for each in partitions
        )
        # The ranks over which a sequence's KV is spread by token, in the order of their pools.
        self.kv_pools = self.dp if spec.sp > 1 else self.cp

    def connect(self, rendezvous: str, device: torch.device) -> None:
        """Waits for the whole mesh. The same rendezvous again does nothing; another rebuilds."""
        if self.mesh.size == 1 or rendezvous == self._rendezvous:
            return
        self.close()
        # torch names groups by a count, which a try that failed leaves raised. Ranks whose counts
        # differ would wait for each other under different keys.
        dist.distributed_c10d._world.group_count = 0
        dist.init_process_group(
            COLLECTIVES[device.type],
            store=_store(rendezvous, self.mesh),
            rank=self.mesh.index,
            world_size=self.mesh.size,
            timeout=TIMEOUT,
        )
        self._rendezvous = rendezvous
        try:
            self._make_groups(device)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Needs no peer to be alive."""
        if self._rendezvous is None:
            return
        self._rendezvous = None
        for group in (*self._own.values(), self.cpu_group):
            group.handle = None
        dist.destroy_process_group()

    def _make_groups(self, device: torch.device) -> None:
        for ranks in self._all:
            if len(ranks) > 1:
                whole = ranks == self.mesh.ranks
                handle = dist.group.WORLD if whole else dist.new_group(list(ranks), TIMEOUT)
                if ranks in self._own:
                    self._own[ranks].handle = handle
        if self.cpu_group is not self.mesh:
            self.cpu_group.handle = dist.new_group(timeout=TIMEOUT, backend="gloo")
        # NCCL and HCCL connect, and take their buffers, only when first used.
        for group in self._own.values():
            group.all_reduce(torch.zeros(1, device=device)).item()
        calm_gloo_threads()


def _store(rendezvous: str, mesh: Group) -> Store:
    """For TCP only a client: `Rendezvous.host` has opened the store."""
    url = urlsplit(rendezvous)
    if url.scheme == "file":
        store = FileStore(rendezvous.removeprefix("file://"), mesh.size)
        store.set_timeout(TIMEOUT)
        return store
    if url.scheme != "tcp" or not url.hostname or not url.port:
        raise ConfigError(f"the rendezvous {rendezvous!r} is not file://PATH or tcp://HOST:PORT")
    return TCPStore(url.hostname, url.port, timeout=TIMEOUT)
