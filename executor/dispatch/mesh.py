"""A mesh: the ranks that share collectives, and so fail and recover together."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from executor.config.settings import Settings
from executor.config.topology import RankInfo
from executor.dispatch.batcher import Batcher
from executor.dispatch.block_leases import BlockLeases
from executor.dispatch.histogram import RECOVERY_BOUNDS
from executor.dispatch.lane import CallError, Lane, Outcomes
from executor.transport.outlets import CALL_BYTES, PROCESS_LANE, Outlet
from stepring._shared.histogram import Histogram
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call

BOOT_ID = secrets.randbits(64)


@dataclass(frozen=True)
class MeshFault:
    error: CallError
    call: Call | None  # the one that failed, unless a rank was lost


class Mesh:
    def __init__(
        self,
        index: int,
        rank_infos: Sequence[RankInfo],
        outlets: Mapping[str, Sequence[Outlet]],
        settings: Settings,
        info: pb.Info,
    ) -> None:
        """For each lane, `outlets` has one to each of the mesh's nodes."""
        self.index = index
        self.rank_infos = rank_infos
        self.ranks = [each.rank for each in rank_infos]
        self.nodes = sorted({each.node for each in rank_infos})
        self.dp_groups = sorted({each.dp_group for each in rank_infos})
        # Each DP group's is the first rank of its last stage, where the tokens are drawn.
        size = len(rank_infos) // len(self.dp_groups)
        self.leaders = self.ranks[size - size // settings.pp :: size]
        self.epochs = [pb.Epoch(boot_id=BOOT_ID) for _ in self.dp_groups]
        self.step_timeout = settings.step_timeout
        self._info = info

        self.is_healthy = False
        self.healthy_at = 0.0  # when it last became so
        self.detail = ""  # why it is not
        self.in_crash_loop = False  # it would have ended the daemon, were it the only one
        # The supervisor takes each. One is enough, since only a healthy mesh can have a fault.
        self.faults: asyncio.Queue[MeshFault] = asyncio.Queue(1)
        self.fault_count = self.kv_losses = 0
        self.recovery_times = Histogram(RECOVERY_BOUNDS)
        # Ranks without a worker, and among them those whose node is out of reach too.
        self.absent = dict.fromkeys(self.ranks, CallError(pb.CODE_UNAVAILABLE, "not started"))
        self.unreachable: dict[int, CallError] = {}

        self.lanes = {name: Lane(self.ranks, outlets[name], self.absent) for name in CALL_BYTES}
        self.lanes[PROCESS_LANE] = Lane(self.ranks, outlets[PROCESS_LANE], self.unreachable)
        self.steps, self.control, self.transfer, self.recovery, self.process = self.lanes.values()
        self.batcher = Batcher(
            self._request_lane(), self.leaders, self.step_timeout, self.on_step_error
        )
        self.leases = [
            BlockLeases(self.batcher, group, epoch, info, settings.kv_lease_timeout)
            for group, epoch in enumerate(self.epochs)
        ]
        self.hold_lock = asyncio.Lock()  # only one DP group at a time may hold the ranks

    def most_passes(self, step: pb.Step) -> int:
        """A pass whose drafts are not finite runs again without them."""
        may_draft = step.draft_counts and self._info.speculation.draft_tokens
        return (step.iterations or 1) * (2 if may_draft else 1)

    def ring_depths(self, rank: int) -> dict[str, int]:
        return {name: self.lanes[name].depth(rank) for name in sorted(CALL_BYTES)}

    def send_or_fail(self, call: Call, timeout: float) -> asyncio.Future[Outcomes | CallError]:
        """For a call that changes the ranks: if it fails they may differ, so that is a fault."""
        answer: asyncio.Future[Outcomes | CallError] = asyncio.Future()

        def on_end(result: Outcomes | CallError) -> None:
            if isinstance(result, CallError):
                self.on_step_error(result, call)
            if not answer.cancelled():
                answer.set_result(result)

        self.steps.send(call, timeout, on_end)
        return answer

    async def attempt(self, job: Callable[["Mesh"], Awaitable[Outcomes]]) -> Outcomes:
        """The job's CallError becomes the outcome of every rank."""
        try:
            return await job(self)
        except CallError as error:
            return dict.fromkeys(self.ranks, error)

    def become_healthy(self) -> None:
        self.is_healthy, self.healthy_at, self.in_crash_loop = True, time.monotonic(), False

    def lose(self, ranks: Iterable[int], error: CallError) -> None:
        self.absent.update(dict.fromkeys(ranks, error))
        self._fail(MeshFault(error, None), in_flight=error)
        for lane in self.lanes.values():
            lane.give_up_on_absent()

    def lose_node(self, node: int, error: CallError) -> None:
        ranks = [each.rank for each in self.rank_infos if each.node == node]
        self.unreachable.update(dict.fromkeys(ranks, error))
        self.lose(ranks, error)

    def regain_node(self, node: int, living: set[int]) -> None:
        for each in self.rank_infos:
            if each.node == node:
                self.unreachable.pop(each.rank, None)
                if each.rank in living:
                    self.absent.pop(each.rank, None)

    def on_step_error(self, error: CallError, call: Call) -> None:
        if error.code != pb.CODE_RESOURCE_EXHAUSTED:
            behind = CallError(pb.CODE_ABORTED, f"a request before this one failed: {error}")
            self._fail(MeshFault(error, call), in_flight=behind)

    def end_epochs(self, error: CallError) -> bool:
        """Fails the steps in flight, and takes no more. Returns whether the mesh was healthy."""
        if not self.is_healthy:
            return False
        self.is_healthy = False
        for group, epoch in enumerate(self.epochs):
            epoch.number += 1
            self.batcher.drop_queued(group, error)
            self.batcher.kept[group].doubt(self.leases[group].pulled.unconfirmed())
            self.leases[group].end_epoch()
        for lane in (self.steps, self.control, self.transfer):
            lane.fail_all(error)
        return True

    def _request_lane(self) -> Lane:
        return self.steps

    def _fail(self, fault: MeshFault, in_flight: CallError) -> None:
        if self.is_healthy:
            self.detail = str(fault.error)
            self.fault_count += 1
            # First, so that the supervisor runs before the schedulers' streams hear of it.
            self.faults.put_nowait(fault)
            self.end_epochs(in_flight)
