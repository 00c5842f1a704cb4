"""A replica: one `stepring serve`, and its only scheduler. Neither outlives the other."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress

import ray
from ray import serve

from stepring import AsyncClient, Handover, Tls
from stepring._shared import die_with_parent
from stepring.gateway.instance import POLL_SECONDS, Instance
from stepring.gateway.routing import Job
from stepring.ray.config import Options
from stepring.ray.remote import TARGET_TIMEOUT, Description, answering, model_id
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb

STOP_TIMEOUT = 10.0
VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"

log = logging.getLogger("ray.serve")


class Replica:
    async def __init__(self, settings: Options, prefix_caching: bool) -> None:  # type: ignore[misc]
        self._tasks: list[asyncio.Task[None]] = []
        self._daemon: subprocess.Popen[bytes] | None = None
        tls = Tls.from_paths(*(_setting(settings, f"tls_{key}") for key in ("cert", "key", "ca")))
        host = _choose_host(settings["role"], bool(tls or settings.get("insecure")))
        self._reservation, address = _reserve_port(host)
        self._daemon = daemon = _start_daemon(settings | {"listen": address})
        self._client = AsyncClient(address, tls)
        name = f"Ray Serve replica {serve.get_replica_context().replica_tag}"
        self._instance = Instance(self._client, name, prefix_caching=prefix_caching)
        self._tasks.append(asyncio.create_task(self._keep_scheduling()))
        while not self._instance.is_up:  # the daemon has a deadline for each stage of its start
            if (code := daemon.poll()) is not None:
                self._tasks[0].cancel()
                raise RuntimeError(f"stepring serve exited with {code}; the replica's log says why")
            await asyncio.sleep(RETRY_SECONDS)
        await self._advertise_model()
        self._tasks.append(asyncio.create_task(self._follow_updates()))
        log.info("the daemon listens on %s", address)
        self._tasks.append(asyncio.create_task(_exit_with(daemon)))

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._daemon:
            self._daemon.terminate()
            # Past that, it is killed as this process ends.
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._daemon.wait, STOP_TIMEOUT)

    async def _keep_scheduling(self) -> None:
        """The daemon does not listen at first, and a connection to it can be lost."""
        while True:
            await self._instance.run()
            await asyncio.sleep(POLL_SECONDS)

    async def _advertise_model(self) -> None:
        """In this order, since Ray forgets the id that it has not heard for longest."""
        await self._advertise(model_id(self._instance.cards))
        await self._advertise(next(iter(self._instance.cards.values())).weights)

    async def _follow_updates(self) -> None:
        cards = self._instance.cards
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._instance.cards != cards:
                cards = self._instance.cards
                await self._advertise_model()

    @serve.multiplexed(max_num_models_per_replica=2)  # type: ignore[untyped-decorator]
    async def _advertise(self, identity: str) -> str:
        """Ray notes each argument as a model that this replica has."""
        return identity

    async def check_health(self) -> None:
        if not await self._client.is_healthy("liveness"):
            raise RuntimeError(f"the daemon has failed: {(await self._client.status()).detail}")

    async def describe(self) -> Description:
        await self._instance.refresh()
        return self._instance.is_up, self._instance.cards

    async def tokenizer(self) -> pb.Tokenizer:
        return await self._instance.tokenizer()

    async def prefill(self, job: Job) -> AsyncGenerator[Handover | None, None]:
        yield None
        async with self._instance.prefill(job) as handover:
            yield handover
            await asyncio.sleep(TARGET_TIMEOUT)  # the proxy cancels this once decode has the KV

    async def generate(self, job: Job, handover: Handover | None) -> AsyncGenerator[object, None]:
        async with aclosing(answering(self._instance.generate(job, handover))) as items:
            async for item in items:
                yield item


def _setting(settings: Options, key: str) -> str | None:
    return settings.get(key) or os.environ.get(f"STEPRING_{key.upper()}")


def _choose_host(role: str, may_open: bool) -> str:
    if role == "prefill" and not may_open and sum(node["Alive"] for node in ray.nodes()) > 1:
        raise RuntimeError(
            "decode replicas on other nodes must reach this daemon; in experimental_configs."
            "stepring set tls_cert, tls_key and tls_ca, or `insecure: true` on a trusted network"
        )
    return str(ray.util.get_node_ip_address()) if may_open else "127.0.0.1"


def _reserve_port(host: str) -> tuple[socket.socket, str]:
    """While the socket is open no other process draws the port, yet the daemon can listen on it."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    return holder, f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _start_daemon(settings: Options) -> subprocess.Popen[bytes]:
    """The kernel ties it to the calling thread, so that must be the one with the event loop."""
    python = [sys.executable, "-P"]
    wrapper = [*python, "-m", die_with_parent.__name__, str(os.getpid())]
    command = [*wrapper, *python, "-m", "executor", "serve", *_flags(settings)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=_environment())


def _environment() -> dict[str, str]:
    """Ray lists a replica's NPUs in any order, and torch_npu sees none unless they ascend."""
    environment = dict(os.environ)
    ids = environment.get(VISIBLE_NPUS, "").split(",")
    if all(map(str.isdecimal, ids)):
        environment[VISIBLE_NPUS] = ",".join(sorted(ids, key=int))
    return environment


def _flags(settings: Options) -> Iterator[str]:
    for key, value in settings.items():
        name = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif value is not None:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


async def _exit_with(daemon: subprocess.Popen[bytes]) -> None:
    """Ray moves requests off a dead replica at once, but off an unhealthy one only much later."""
    code = await asyncio.to_thread(daemon.wait)
    log.error("the daemon exited with %d, so this replica does too", code)
    os._exit(1)
