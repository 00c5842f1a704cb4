"""Tells systemd how a daemon or a gateway is, by sd_notify. Does nothing outside systemd."""

import asyncio
import os
import socket
from collections.abc import Callable

from executor.lifecycle import Lifecycle, describe
from executor.logs import log
from stepring.v1.executor_pb2 import STATE_DRAINING, STATE_READY

ANNOUNCEMENTS = {STATE_READY: "READY=1\n", STATE_DRAINING: "STOPPING=1\n"}
# systemd ignores a datagram of more than 4096 bytes.
MAX_STATUS_TEXT = 500
LOOK_SECONDS = 0.2


async def report_states(lifecycle: Lifecycle) -> None:
    async for event in lifecycle.events():
        # On one line, or the text could carry assignments of its own.
        text = " ".join(describe(event).split())[:MAX_STATUS_TEXT]
        _notify(f"{ANNOUNCEMENTS.get(event.state, '')}STATUS={text}")


async def report_gateway(is_up: Callable[[], bool]) -> None:
    """It is ready once it has a daemon, so that the next gateway is not restarted before."""
    told = None
    while os.environ.get("NOTIFY_SOCKET"):
        if told != (told := is_up()):
            _notify("READY=1\nSTATUS=serving" if told else "STATUS=waiting for a daemon")
        await asyncio.sleep(LOOK_SECONDS)


async def feed_watchdog() -> None:
    """Runs on the event loop, so the watchdog fires if that hangs. Workers have step deadlines."""
    microseconds = int(os.environ.get("WATCHDOG_USEC", 0))
    while microseconds and int(os.environ.get("WATCHDOG_PID", os.getpid())) == os.getpid():
        _notify("WATCHDOG=1")
        await asyncio.sleep(microseconds / 1e6 / 3)


def _notify(message: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    address = "\0" + path[1:] if path.startswith("@") else path
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
        notifier.settimeout(0.1)
        try:
            notifier.sendto(message.encode(errors="replace"), address)
        except OSError as error:
            log.warning("cannot notify systemd", error=str(error))
