"""The process in which a daemon runs the scheduler of its gateways.

It takes PARENT_PID, a descriptor that names the daemon's private socket, a control socket and the
log's level. Each control message brings a socket that leads to a gateway. It answers with a
heartbeat, and ends once the daemon has shut that socket. Log lines go to stdout, each behind its
level's number.
"""

import asyncio
import gc
import logging
import os
import socket
import sys
import textwrap
from contextlib import suppress

import uvloop
from setproctitle import setproctitle

from stepring import AsyncClient
from stepring._shared.die_with_parent import die_with
from stepring.gateway.host import Host
from stepring.gateway.pacing import let_threads_in
from stepring.gateway.pipe import over_socket

HEARTBEAT_SECONDS = 0.25


class Levelled(logging.Formatter):
    """Each line of a traceback has its error's level, and so is logged whenever that is."""

    def format(self, record: logging.LogRecord) -> str:
        return textwrap.indent(super().format(record), f"{record.levelno} ")


def main(parent: int, daemon_fd: int, control_fd: int, log_level: int) -> None:
    die_with(parent)
    setproctitle("stepring scheduler")
    (handler := logging.StreamHandler(sys.stdout)).setFormatter(Levelled())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("stepring.requests").setLevel(log_level)
    let_threads_in()
    gc.freeze()  # a collection that scanned the imports would leave the devices without steps
    with socket.socket(fileno=control_fd) as control:
        control.setblocking(False)
        uvloop.run(_serve(f"unix:/proc/self/fd/{daemon_fd}", control))


async def _serve(address: str, control: socket.socket) -> None:
    async with AsyncClient(address) as client, asyncio.TaskGroup() as group:
        host = Host(client, f"stepring gateways (scheduler pid {os.getpid()})")
        beating = group.create_task(_beat(control))
        while gateway := await _next_gateway(control):
            group.create_task(_serve_gateway(host, gateway))
        host.close()
        beating.cancel()


async def _serve_gateway(host: Host, end: socket.socket) -> None:
    async with over_socket(end) as pipe:
        await host.serve(pipe)


async def _next_gateway(control: socket.socket) -> socket.socket | None:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(control.fileno(), is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(control.fileno())
    with suppress(ConnectionError):
        for fd in socket.recv_fds(control, 1, 1)[1]:
            return socket.socket(fileno=fd)
    return None


async def _beat(control: socket.socket) -> None:
    while True:
        with suppress(OSError):  # the daemon is behind, or has gone
            control.send(b".")
        await asyncio.sleep(HEARTBEAT_SECONDS)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
