"""A mesh: the ranks that share collectives, and so fail and are recovered together."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from executor.config.topology import RankInfo
from executor.dispatch.batcher import Batcher
from executor.dispatch.histogram import RECOVERY_BOUNDS, Histogram
from executor.dispatch.lane import CallError, Lane
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Reply

BOOT_ID = secrets.randbits(64)
# A rank sees a closed connection before its daemon sees the death that closed it.
CAUSE_DELAY = 0.5


class Mesh:
    def __init__(
        self,
        index: int,
        rank_infos: Sequence[RankInfo],
        step_timeout: float,
        post: Callable[["Mesh", str, bytes], None],
        on_fault: Callable[["Mesh", CallError, Call | None], None],
    ) -> None:
        self.index = index
        self.rank_infos = rank_infos
        self.ranks = [rank_info.rank for rank_info in rank_infos]
        self.nodes = sorted({rank_info.node for rank_info in rank_infos})
        self.dp_groups = sorted({rank_info.dp_group for rank_info in rank_infos})
        self.epochs = [pb.Epoch(boot_id=BOOT_ID) for _ in self.dp_groups]
        self.is_healthy = False
        self.on_epochs_end: list[Callable[[], None]] = []
        self.faults = 0
        self.recovery_times = Histogram(RECOVERY_BOUNDS)
        self._on_fault = on_fault

        # Ranks without a worker, and among them those whose node is out of reach too.
        self.absent = dict.fromkeys(self.ranks, CallError(pb.CODE_UNAVAILABLE, "not started"))
        self.unreachable: dict[int, CallError] = {}
        self._lanes = {
            name: Lane(self.ranks, partial(post, self, name), absent)
            for name, absent in (
                ("step", self.absent),
                ("control", self.absent),
                ("transfer", self.absent),
                ("recovery", self.absent),
                ("process", self.unreachable),
            )
        }
        self.steps, self.control, self.transfer, self.recovery, self.process = self._lanes.values()
        self.leaders = leaders = self.ranks[:: len(rank_infos) // len(self.dp_groups)]
        self.step_timeout = step_timeout
        self.batcher = Batcher(self.steps, leaders, step_timeout, self.on_step_error)

    def deliver(self, lane: str, rank: int, reply: Reply) -> None:
        if reply.HasField("failure") and reply.failure.kind == Failure.KIND_NETWORK:
            loop = asyncio.get_running_loop()
            loop.call_later(CAUSE_DELAY, self._lanes[lane].deliver, rank, reply)
        else:
            self._lanes[lane].deliver(rank, reply)

    def ring_depths(self, rank: int) -> dict[str, int]:
        rings = self._lanes.keys() - {"process", "requests"}
        return {name: self._lanes[name].depth(rank) for name in sorted(rings)}

    def lose(self, ranks: Iterable[int], error: CallError) -> None:
        self.absent.update(dict.fromkeys(ranks, error))
        if self.end_epochs(error):
            self._on_fault(self, error, None)
        for lane in self._lanes.values():
            lane.give_up_on_absent()

    def lose_node(self, node: int, error: CallError) -> None:
        ranks = [rank_info.rank for rank_info in self.rank_infos if rank_info.node == node]
        self.unreachable.update(dict.fromkeys(ranks, error))
        self.lose(ranks, error)

    def regain_node(self, node: int, living: set[int]) -> None:
        for rank_info in self.rank_infos:
            if rank_info.node == node:
                self.unreachable.pop(rank_info.rank, None)
                if rank_info.rank in living:
                    self.absent.pop(rank_info.rank, None)

    def on_step_error(self, error: CallError, call: Call) -> None:
        behind = CallError(pb.CODE_ABORTED, f"a request before this one failed: {error}")
        if error.code != pb.CODE_RESOURCE_EXHAUSTED and self.end_epochs(behind):
            self._on_fault(self, error, call)

    def end_epochs(self, error: CallError) -> bool:
        """Fails the steps in flight, and takes no more. Returns whether the mesh was healthy."""
        if not self.is_healthy:
            return False
        self.is_healthy = False
        for group, epoch in enumerate(self.epochs):
            epoch.number += 1
            self.batcher.drop_queued(group, error)
        for listener in self.on_epochs_end:
            listener()
        for lane in (self.steps, self.control, self.transfer):
            lane.fail_all(error)
        return True
