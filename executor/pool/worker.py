"""One worker process, as its daemon sees it."""

import asyncio
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil

from executor.config.topology import RankInfo, Topology
from executor.pool.kept import KeptDescriptors
from executor.process.child import Child
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import RankHealth

SAMPLE_SECONDS = 0.3
STACK_SECONDS = 1.0  # nothing marks a dump's end
MAX_STACK_BYTES = 8192
# Of a core. Threads that only wait for the GIL stay below it.
BUSY_SHARE = 0.05


@dataclass(eq=False)
class Worker:
    rank_info: RankInfo
    process: Child
    kept: KeptDescriptors  # its rank's
    stack_fd: int  # a file that it writes its stacks to on SIGUSR1
    state: pb.WorkerState.ValueType = pb.WORKER_STATE_STARTING
    restarts: int = 0  # how many workers its rank had before it
    heartbeats: int = 0
    killed_because: str = ""  # if the daemon found it frozen
    gone: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def waits_for_disk(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            threads = psutil.Process(self.process.pid).threads()
            return psutil.STATUS_DISK_SLEEP in (psutil.Process(t.id).status() for t in threads)
        return False

    @property
    def cpu_seconds(self) -> float:
        """From its own clock: /proc counts in ticks, and two of those make a sleeper look busy."""
        return time.clock_gettime(~self.process.pid << 3 | 2)  # as clock_getcpuclockid(3) gives

    def note(self, health: RankHealth) -> None:
        if health.healthy:
            self.state = pb.WORKER_STATE_READY
        elif self.state == pb.WORKER_STATE_READY:
            self.state = pb.WORKER_STATE_RECOVERING

    def status(self) -> pb.WorkerStatus:
        return pb.WorkerStatus(
            rank=self.rank_info.rank,
            pid=self.process.pid,
            state=self.state,
            device_id=self.rank_info.device_id,
            log_lines_lost=self.process.output.lost,
            restarts=self.restarts,
            node=self.rank_info.node,
            dp_group=self.rank_info.dp_group,
            not_kept=self.kept.not_kept,
        )

    async def report(self) -> pb.RankReport:
        """Tells slow from stuck, and takes its threads' stacks."""
        with suppress(OSError), ExitStack() as stack:
            # Its own descriptor closes if it dies meanwhile.
            stack.callback(os.close, fd := os.dup(self.stack_fd))
            busy, stopped = await self._cpu_share(), self.is_stopped
            if stopped:
                activity = "stuck: a signal has stopped it"
            elif busy < BUSY_SHARE:
                activity = "stuck or idle: it is using no CPU"
            else:
                activity = f"slow: it is using {busy:.0%} of a core"
            return pb.RankReport(activity=activity, stack=await self._stack(fd, stopped))
        return pb.RankReport(activity="dead")

    async def _cpu_share(self) -> float:
        used, started = self.cpu_seconds, time.monotonic()
        await asyncio.sleep(SAMPLE_SECONDS)
        return (self.cpu_seconds - used) / (time.monotonic() - started)

    async def _stack(self, fd: int, stopped: bool) -> str:
        os.ftruncate(fd, 0)
        os.lseek(fd, 0, os.SEEK_SET)
        # It can write only while it runs.
        self.process.signal(signal.SIGUSR1, signal.SIGCONT)
        await asyncio.sleep(STACK_SECONDS)
        if stopped:
            self.process.signal(signal.SIGSTOP)
        # The main thread comes last.
        text = os.pread(fd, MAX_STACK_BYTES, max(0, os.fstat(fd).st_size - MAX_STACK_BYTES))
        return text.decode(errors="replace")


def mindie_flags(rank_info: RankInfo, topology: Topology, label: str, role: str) -> list[str]:
    flags: dict[str, object] = {
        "local_rank": rank_info.local_rank,
        "local_world_size": len(topology.on_node(rank_info.node)),
        "npu_num_per_dp": len(topology.groups["dp"][0]),
        "npu_device_id": rank_info.device_id,
        "parent_pid": os.getpid(),
        "shm_name_prefix": label,
    }
    if topology.nodes > 1:
        flags |= {"global_rank": rank_info.rank, "global_world_size": len(topology.rank_infos)}
    if role_type := {"edge": "master", "cloud": "slave"}.get(role):
        flags |= {"layerwise_disaggregated": "true", "layerwise_disaggregated_role_type": role_type}
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]
