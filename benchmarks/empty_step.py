"""One empty step at a time, against a grpc.aio server that only echoes the same bytes.

Both servers are processes of their own, on uvloop and a Unix socket. Both clients are grpc.aio
streams on one uvloop, which write and then read. This file is also the echo's program.
"""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc
import uvloop

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import ROOT
from benchmarks.overhead import null_daemon
from stepring import AsyncClient
from stepring.channel import async_channel
from stepring.v1 import executor_pb2 as pb

ROUNDS, TRIPS = 7, 500
TIMEOUT = 120


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, null_daemon() as daemon:
        address = f"unix:{folder}/echo"
        with subprocess.Popen([sys.executable, "-m", __name__, address], cwd=ROOT) as echo:
            try:
                us = uvloop.run(_measure(daemon.address, address))
            finally:
                echo.kill()
    bare = ("echo", us["echo"])
    measure = "an unpipelined empty step / a bare grpc.aio echo"
    yield ratio(measure, ("AsyncClient", us["client"]), bare, "us", at_most=1.5)
    yield ratio(f"{measure}, both from a bare client", ("daemon", us["daemon"]), bare, "us")


async def _measure(daemon: str, echo: str) -> dict[str, list[float]]:
    us = defaultdict(list)
    async with (
        asyncio.timeout(TIMEOUT),
        AsyncClient(daemon) as client,
        async_channel(daemon, None) as to_daemon,
        async_channel(echo, None) as to_echo,
    ):
        await to_echo.channel_ready()
        step = pb.Step()
        for _ in range(rounds(ROUNDS)):
            async with client.open() as stream:
                us["client"].append(await _median_us(stream.run, step))

            call = to_daemon.stream_stream("/stepring.v1.Executor/Run")()
            opened = await _trip(call, pb.RunRequest(open=pb.Open()).SerializeToString())
            epoch = pb.RunResponse.FromString(opened).epoch
            request = pb.RunRequest(id=1, epoch=epoch, step=step).SerializeToString()
            us["daemon"].append(await _median_us(_trip, call, request))
            if not pb.RunResponse.FromString(await _trip(call, request)).HasField("result"):
                raise RuntimeError("the daemon refused the empty step")
            await _close(call)

            call = to_echo.stream_stream("/Echo/Run")()
            us["echo"].append(await _median_us(_trip, call, request))
            await _close(call)
    return us


async def _trip(call: Any, request: bytes) -> bytes:
    await call.write(request)
    return await call.read()


async def _close(call: Any) -> None:
    await call.done_writing()
    await call.code()


async def _median_us(trip: Callable[..., Awaitable[object]], *arguments: object) -> float:
    """The first fifth only warms up."""
    times = []
    for _ in range(TRIPS):
        started = time.perf_counter_ns()
        await trip(*arguments)
        times.append(time.perf_counter_ns() - started)
    return statistics.median(times[TRIPS // 5 :]) / 1000


async def _serve_echo(address: str) -> None:
    async def run(_: object, context: Any) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message)

    methods = {"Run": grpc.stream_stream_rpc_method_handler(run)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination(2 * TIMEOUT)


if __name__ == "__main__":
    uvloop.run(_serve_echo(sys.argv[1]))
