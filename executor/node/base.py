"""What a master and a slave have in common: a plan, the workers for it, and a status."""

import os
import resource
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

from executor import preflight
from executor.config.settings import Settings
from executor.lifecycle import Lifecycle
from executor.model.files import ModelFiles
from executor.plan import VERSION, Plan
from executor.pool.pool import Destination, Pool
from executor.pool.process_control import ProcessControl
from executor.pool.weights import NodeWeights
from executor.process.forkserver import fork_server
from executor.tasks import Spawn, background_tasks
from executor.transport.outlets import LocalOutlets, local_outlets
from stepring.v1 import executor_pb2 as pb


class Node(ABC):
    weights: NodeWeights  # once it has a plan

    def __init__(self, settings: Settings, lifecycle: Lifecycle) -> None:
        self.settings = settings
        self.lifecycle = lifecycle
        self.files = ModelFiles(settings)  # those that it was started with
        self.dp_groups = 0
        self._pool: Pool | None = None
        self._started_at = time.monotonic()

    async def run(self) -> None:
        """Runs until it is cancelled, and then stops the workers. Raises a Fault that ends it."""
        async with fork_server(self.settings.load_timeout) as forks, background_tasks() as early:
            early(self.files.read_ahead())
            plan = await preflight.make_plan(self.settings, forks, self.lifecycle.progress)
            self.weights, self.dp_groups = NodeWeights(plan, self.files), plan.topology.sizes["dp"]
            early(self.weights.watch())
            # A worker takes about twenty descriptors, and the usual soft limit is 1024.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            local = plan.topology.by_mesh(self.settings.node_rank)
            async with local_outlets({mesh: len(each) for mesh, each in local.items()}) as outlets:
                self._pool = pool = Pool(plan, forks, outlets, self._route(plan, outlets))
                async with pool.running(), background_tasks() as spawn:
                    ProcessControl(pool, self.weights, bool(self.settings.node_rank), spawn).serve()
                    await self._work(plan, outlets, spawn)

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
                    model_change=self.weights.files.change if self._pool else "",
                )
            ],
        )

    @abstractmethod
    async def drain(self) -> None:
        """Comes between the order to stop and the end of `run`."""

    @abstractmethod
    def _route(self, plan: Plan, outlets: Mapping[int, LocalOutlets]) -> Destination:
        """Sets up where this node's workers send their replies."""

    @abstractmethod
    async def _work(
        self, plan: Plan, outlets: Mapping[int, LocalOutlets], spawn: Spawn
    ) -> None: ...
