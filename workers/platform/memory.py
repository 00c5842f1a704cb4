"""How much of the host's memory this process may use, cgroup limits included."""

import ctypes
from pathlib import Path

import psutil

from workers.platform import cgroups

# The limit's file, the usage's file and the prefix in memory.stat, in cgroup v2 and in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_host_bytes(process: Path = cgroups.SELF) -> int:
    """What can still be allocated. Page cache counts as free, since the kernel reclaims it."""
    available: int = psutil.virtual_memory().available
    for group in cgroups.folders(process, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit, usage = (
                cgroups.read_words(group / limit_file),
                cgroups.read_words(group / usage_file),
            )
            if limit and usage and limit != ["max"]:
                words = cgroups.read_words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                cache = sum(int(stat.get(f"{prefix}{s}_file", 0)) for s in ("active", "inactive"))
                available = min(available, int(limit[0]) - max(0, int(usage[0]) - cache))
    return max(0, available)


def release_freed() -> None:
    """malloc keeps what is freed below a block that is still in use."""
    ctypes.CDLL(None).malloc_trim(0)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
