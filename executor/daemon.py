"""The daemon's life from start to exit."""

import asyncio
import itertools
import signal

from executor import systemd
from executor.config.settings import Settings
from executor.errors import Fault
from executor.layerwise.cloud import Cloud
from executor.layerwise.edge import Edge
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.metrics.listener import serving_metrics
from executor.node.base import Node
from executor.node.master import Master
from executor.node.slave import Slave
from executor.server.server import listening
from executor.signals import stop_signals
from executor.tasks import background_tasks
from stepring.v1 import executor_pb2 as pb


async def serve(settings: Settings) -> int:
    """Returns the exit code."""
    lifecycle = Lifecycle()
    _drain_on_signals(lifecycle)
    master = {"edge": Edge, "cloud": Cloud}.get(settings.role, Master)
    node = Slave(settings, lifecycle) if settings.node_rank else master(settings, lifecycle)

    async with background_tasks() as spawn:
        spawn(systemd.report_states(lifecycle))
        spawn(systemd.feed_watchdog())
        try:
            async with (
                listening(settings, node),
                serving_metrics(node),
                background_tasks() as spawn_node,
            ):
                spawn_node(_run(node))
                await lifecycle.stopping()
                await node.drain()
        except Fault as fault:
            lifecycle.fail(fault)
            await asyncio.sleep(0)  # lets systemd hear why
    if not lifecycle.exit_code:
        log.info("stopped")
    return lifecycle.exit_code


def _drain_on_signals(lifecycle: Lifecycle) -> None:
    """The second cuts the drain short. They are counted: a slave may drain before it gets one."""
    earlier = itertools.count()

    def on_signal(number: signal.Signals) -> None:
        if number != signal.SIGHUP and next(earlier):  # a terminal that closes sends two
            lifecycle.over.set()
        elif not lifecycle.move(pb.STATE_DRAINING, f"got {number.name}"):
            log.info(f"got {number.name} while {lifecycle}")

    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)


async def _run(node: Node) -> None:
    try:
        await node.run()
    except Fault as fault:
        node.lifecycle.fail(fault)
