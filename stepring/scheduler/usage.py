"""What one of a scheduler's callers takes of it."""

from dataclasses import dataclass


@dataclass
class Usage:
    """All but `kv_usage` count only the caller's requests, so they add up over callers."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0  # the share of the device's blocks that anyone's requests hold
    prefix_queries: int = 0  # tokens that were looked up, when their request was first admitted
    prefix_hits: int = 0
    preemptions: int = 0
