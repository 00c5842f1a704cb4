"""Finds out what a worker that missed its deadline is doing."""

import asyncio
import signal
from contextlib import suppress

import psutil

from executor.logs import log
from executor.pool import Worker
from stepring.v1.executor_pb2 import WORKER_STATE_SLOW, WORKER_STATE_STUCK

SAMPLE_SECONDS = 0.3
STACK_TIMEOUT = 1.0
STACK_SECONDS = 0.05


async def diagnose(worker: Worker) -> None:
    """Marks it slow or stuck, and has it print its threads' stacks into the log."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(worker.process.pid)
        before = _cpu_seconds(process)
        await asyncio.sleep(SAMPLE_SECONDS)
        busy = (_cpu_seconds(process) - before) / SAMPLE_SECONDS
        stopped = process.status() == psutil.STATUS_STOPPED

        if stopped:
            worker.state, verdict = WORKER_STATE_STUCK, "stuck: a signal has stopped it"
        elif busy < 0.05:
            worker.state, verdict = WORKER_STATE_STUCK, "stuck: it is using no CPU"
        else:
            worker.state, verdict = WORKER_STATE_SLOW, f"slow: it is using {busy:.0%} of a core"
        log.warning(f"the worker is {verdict}; its stacks follow", rank=worker.seat.rank)
        await _print_stacks(worker, stopped)


async def _print_stacks(worker: Worker, stopped: bool) -> None:
    printed = worker.process.output.printed
    printed.clear()
    worker.process.signal(signal.SIGUSR1)
    if stopped:
        # It can print only while it runs. Whoever stopped it gets it back as it was.
        worker.process.signal(signal.SIGCONT)
        with suppress(TimeoutError):
            await asyncio.wait_for(printed.wait(), STACK_TIMEOUT)
        await asyncio.sleep(STACK_SECONDS)
        worker.process.signal(signal.SIGSTOP)


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
