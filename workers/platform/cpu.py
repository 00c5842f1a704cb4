"""How many cores this process may keep busy, cgroup quotas included."""

import math
import os
from pathlib import Path

from workers.platform import cgroups

_NODE_CORES = len(os.sched_getaffinity(0))  # before this worker is bound to its part of them


def cpu_quota(process: Path = cgroups.SELF) -> float:
    """How many cores' worth of time the cgroups allow; infinite without a quota."""
    cores = math.inf
    for group in cgroups.folders(process, "cpu"):
        quota = cgroups.read_words(group / "cpu.max") or (
            cgroups.read_words(group / "cpu.cfs_quota_us")
            + cgroups.read_words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0] not in ("max", "-1"):
            cores = min(cores, int(quota[0]) / int(quota[1]))
    return cores


def usable_cores(process: Path = cgroups.SELF, workers: int = 1) -> int:
    """For one of the node's `workers`, whether or not they are bound to cores of their own.

    Rounded down, because threads that outrun the quota are all stopped until its next period.
    """
    share = min(_NODE_CORES, cpu_quota(process)) / workers
    return max(1, int(min(len(os.sched_getaffinity(0)), share)))
