"""What a master and a slave have in common: a plan, the workers for it, and a status."""

import os
import socket
import time
from abc import ABC, abstractmethod

from executor import preflight
from executor.config.settings import Settings
from executor.lifecycle import Lifecycle
from executor.plan import VERSION, Plan
from executor.pool.pool import Pool
from executor.pool.process_control import ProcessControl
from executor.process.forkserver import fork_server
from executor.tasks import Spawn, background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Reply


class Node(ABC):
    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        self.settings = settings
        self.lifecycle = lifecycle
        self._pool: Pool | None = None
        self._started_at = time.monotonic()

    async def run(self) -> None:
        """Runs until it is cancelled, and then stops the workers. Raises a Fault that ends it."""
        async with fork_server(self.settings.load_timeout) as forks:
            plan = await preflight.make_plan(self.settings, forks, self.progress)
            self._pool = Pool(plan, forks, listener=self)
            async with self._pool.running(), background_tasks() as spawn:
                await self.work(plan, ProcessControl(self._pool, self, spawn), spawn)

    def progress(self, detail: str) -> None:
        self.lifecycle.move(pb.STATE_STARTING, detail)

    def status(self) -> pb.Status:
        workers = self._pool.workers if self._pool else {}
        return pb.Status(
            state=self.lifecycle.state,
            detail=self.lifecycle.now.detail,
            workers=[workers[rank].status() for rank in sorted(workers)],
            kv_transfer=pb.KvTransferStatus(),
            version=VERSION,
            pid=os.getpid(),
            uptime_seconds=time.monotonic() - self._started_at,
            nodes=[
                pb.NodeStatus(
                    node=self.settings.node_rank,
                    host=socket.gethostname(),
                    pid=os.getpid(),
                    detail=str(self.lifecycle).partition(":")[0],
                )
            ],
        )

    @abstractmethod
    async def work(self, plan: Plan, keeper: ProcessControl, spawn: Spawn) -> None: ...

    @abstractmethod
    async def drain(self) -> None:
        """Comes between the order to stop and the end of `run`."""

    @abstractmethod
    def on_reply(self, mesh: int, lane: str, rank: int, reply: Reply) -> None: ...

    @abstractmethod
    def on_loss(self, rank: int, message: str) -> None: ...
