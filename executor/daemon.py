"""The daemon's life from start to exit."""

import asyncio
import signal
from contextlib import suppress
from functools import partial

from executor import notify, startup
from executor.errors import Fault
from executor.group import Group
from executor.lane import CallError
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.node import Node
from executor.plan import make_seats
from executor.pool import Pool
from executor.server import listening
from executor.settings import Settings
from executor.tasks import background_tasks
from stepring.v1 import executor_pb2 as pb


async def serve(settings: Settings) -> int:
    """Returns the exit code."""
    lifecycle = Lifecycle()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, lifecycle, number)
    pool = Pool(make_seats(settings), on_loss=lambda error: lifecycle.fail(Fault(str(error))))

    async with background_tasks() as spawn:
        spawn(notify.report_states(lifecycle))
        spawn(notify.feed_watchdog())
        node = Node(lifecycle, pool, [Group(pool, lifecycle, settings, spawn)])
        try:
            async with listening(settings, node), pool.running():
                starting = spawn(_start(settings, node))
                await lifecycle.stopping()
                starting.cancel()
                await _drain(node, settings.drain_timeout)
        except Fault as fault:
            lifecycle.fail(fault)
            await asyncio.sleep(0)  # lets systemd hear why
    if not lifecycle.exit_code:
        log.info("stopped")
    return lifecycle.exit_code


def _on_signal(lifecycle: Lifecycle, number: signal.Signals) -> None:
    # A second signal cuts the drain short.
    if not lifecycle.move(pb.STATE_DRAINING, f"got {number.name}"):
        lifecycle.over.set()


async def _start(settings: Settings, node: Node) -> None:
    progress = partial(node.lifecycle.move, pb.STATE_STARTING)
    try:
        node.loaded = await startup.start(settings, node.pool, progress)
    except Fault as fault:
        node.lifecycle.fail(fault)
    else:
        node.pool.mark_all(pb.WORKER_STATE_READY)
        node.lifecycle.move(pb.STATE_READY, f"serving {settings.model}")


async def _drain(node: Node, timeout: float) -> None:
    """Waits until the schedulers have left, time is up, a second signal comes or a worker dies."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout), background_tasks() as spawn:
            spawn(_end_when_vacant(node))
            await node.lifecycle.over.wait()
    node.lifecycle.over.set()
    node.pool.fail_calls(CallError(pb.CODE_UNAVAILABLE, f"the daemon is {node.lifecycle}"))


async def _end_when_vacant(node: Node) -> None:
    for group in node.groups:
        await group.vacant.wait()
    node.lifecycle.over.set()
