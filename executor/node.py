"""What the services can see of this daemon."""

import os
import time
from dataclasses import dataclass, field

from executor.group import Group
from executor.lifecycle import Lifecycle
from executor.model import Model
from executor.plan import VERSION
from executor.pool import Pool
from stepring.v1 import executor_pb2 as pb


@dataclass
class Node:
    lifecycle: Lifecycle
    pool: Pool
    groups: list[Group]
    loaded: tuple[Model, pb.Info] | None = None
    started_at: float = field(default_factory=time.monotonic)

    def status(self) -> pb.Status:
        return pb.Status(
            state=self.lifecycle.state,
            detail=self.lifecycle.detail,
            epoch=sum(group.epoch.number for group in self.groups),
            groups=[
                pb.GroupStatus(
                    dp_group=index,
                    epoch=group.epoch,
                    scheduler=group.holder,
                    steps=group.steps_done,
                    requests_in_flight=group.in_flight,
                )
                for index, group in enumerate(self.groups)
            ],
            workers=[
                pb.WorkerStatus(
                    rank=rank,
                    pid=worker.process.pid,
                    state=worker.state,
                    device_id=worker.seat.device_id,
                    log_lines_lost=worker.process.output.lost,
                )
                for rank, worker in self.pool.workers.items()
            ],
            info=self.loaded[1] if self.loaded else None,
            version=VERSION,
            pid=os.getpid(),
            uptime_seconds=time.monotonic() - self.started_at,
        )
