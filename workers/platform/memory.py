"""How much of the host's memory and CPU time this process may use, cgroup limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

SELF = Path("/proc/self")

_NODE_CORES = len(os.sched_getaffinity(0))  # before this worker is bound to its part of them

# The limit's file, the usage's file and the prefix in memory.stat, in cgroup v2 and in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_host_bytes(process: Path = SELF) -> int:
    """What can still be allocated. Page cache counts as free, since the kernel reclaims it."""
    available: int = psutil.virtual_memory().available
    for group in _cgroups(process, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = _words(group / limit_file), _words(group / usage_file)
            if limit and usage and limit != ["max"]:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cache = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                available = min(available, int(limit[0]) - max(0, int(usage[0]) - cache))
    return max(0, available)


def cpu_quota(process: Path = SELF) -> float:
    """How many cores' worth of time the cgroups allow; infinite without a quota."""
    cores = math.inf
    for group in _cgroups(process, "cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if quota and quota[0] not in ("max", "-1"):
            cores = min(cores, int(quota[0]) / int(quota[1]))
    return cores


def usable_cores(process: Path = SELF, workers: int = 1) -> int:
    """For one of the node's `workers`, whether or not they are bound to cores of their own.

    Rounded down, because threads that outrun the quota are all stopped until its next period.
    """
    share = min(_NODE_CORES, cpu_quota(process)) / workers
    return max(1, int(min(len(os.sched_getaffinity(0)), share)))


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its visible ancestors."""
    memberships: dict[str, Path] = {}  # by controller; v2 has the empty name
    for line in _text(process / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        memberships |= dict.fromkeys(names.split(","), Path(path))
    for line in _text(process / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            member = memberships.get("" if kind == "cgroup2" else controller)
            # A container mounts only its own part of the tree.
            if member and member.is_relative_to(root):
                inner = member.relative_to(root)
                yield from (mount / level for level in (inner, *inner.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Empty for a file that this kernel, or this level of the tree, does not offer."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return ""
