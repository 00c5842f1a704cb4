"""Tells a frozen worker from a busy one, long before a step's deadline could.

A thread of the worker sends heartbeats, also while the device runs a long pass. Native code that
keeps the GIL, as a compiler may, silences that thread, but it uses the CPU or waits for a disk.
"""

import asyncio
from contextlib import suppress

from executor.plan import HEARTBEATS_TO_MISS
from executor.pool.worker import BUSY_SHARE, Worker
from stepring.v1.executor_pb2 import WORKER_STATE_READY


async def until_frozen(worker: Worker, timeout: float) -> None:
    """It counts its own looks, not the clock, so a pause of the whole machine freezes no one."""
    interval = timeout / HEARTBEATS_TO_MISS
    missed, heartbeats, cpu_seconds = 0, 0, 0.0
    while missed < HEARTBEATS_TO_MISS:
        await asyncio.sleep(interval)
        missed += 1
        # A driver may keep the GIL while it starts, and a load has a deadline of its own.
        if worker.heartbeats != heartbeats or worker.state != WORKER_STATE_READY:
            missed, heartbeats = 0, worker.heartbeats
            continue
        with suppress(OSError):  # it has just died
            before, cpu_seconds = cpu_seconds, worker.cpu_seconds
            is_busy = missed > 1 and cpu_seconds - before > BUSY_SHARE * interval
            if is_busy or worker.waits_for_disk:
                missed = 1
