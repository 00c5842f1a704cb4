"""Takes a mesh from any state to a healthy one. A first start is the case with no worker alive."""

import asyncio
import secrets
from contextlib import suppress

from executor.config.settings import Settings
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.logs import log
from stepring.v1.executor_pb2 import CODE_ABORTED, KvInfo
from stepring.v1.worker_pb2 import Call, Halt, Nothing, Ranks, Reply, Store

KILL_TIMEOUT = 30.0
FROZEN_CHECK_SECONDS = 0.2


async def clear(mesh: Mesh, grace: float, keep_healthy: bool = True) -> bool:
    """Brings each rank out of its pass and its collectives, or kills it.

    Returns whether the mesh can go on as it is, which needs `keep_healthy` and every rank healthy.
    """
    # A rebuild that was cut off may have left a call, behind which no clock would run.
    mesh.steps.fail_all(CallError(CODE_ABORTED, "the mesh is being rebuilt"))
    # Killing comes between the two: only a closed connection frees a peer from a collective.
    for lane, call in (
        (mesh.recovery, Call(halt=Halt(abort=True))),
        (mesh.steps, Call(leave=Nothing())),
    ):
        outcomes = await lane.poll(call, grace)
        if not (healthy := keep_healthy and _all_healthy(outcomes)):
            await _kill_unfit(mesh, outcomes)
    return healthy


async def load(mesh: Mesh, settings: Settings, store_ip: str) -> list[KvInfo]:
    """Starts the missing workers, and joins all on a fresh rendezvous. Gives each one's room."""
    mesh.absent.clear()
    mesh.absent.update(mesh.unreachable)
    await mesh.process.call(Call(start=Nothing()), settings.load_timeout)
    rendezvous = f"{mesh.index}-{secrets.token_hex(8)}"
    if len(mesh.nodes) > 1:
        store = Store(ip=store_ip, port=settings.rendezvous_port or 0)
        replies = await mesh.steps.call(Call(host_store=store), settings.load_timeout)
        rendezvous = replies[0].rendezvous
    replies = await mesh.steps.call(Call(load=rendezvous), settings.load_timeout)
    return [reply.capacity for reply in replies]


async def allocate(mesh: Mesh, settings: Settings, kv: KvInfo) -> list[KvInfo]:
    replies = await mesh.steps.call(Call(allocate=kv), settings.load_timeout)
    return [reply.capacity for reply in replies]


async def kill_frozen_meanwhile(mesh: Mesh) -> None:
    """A rank that is stopped in the middle of a rebuild would hold it up for the load timeout."""
    while True:
        with suppress(CallError):
            await mesh.process.poll(Call(kill_frozen=Nothing()), KILL_TIMEOUT)
        await asyncio.sleep(FROZEN_CHECK_SECONDS)


def _all_healthy(outcomes: Outcomes) -> bool:
    return all(isinstance(each, Reply) and each.health.healthy for each in outcomes.values())


async def _kill_unfit(mesh: Mesh, outcomes: Outcomes) -> None:
    reasons = {
        rank: str(each) if isinstance(each, CallError) else "it cannot join a new group"
        for rank, each in outcomes.items()
        if isinstance(each, CallError) or not each.health.reusable
    }
    for rank in reasons.keys() - mesh.absent.keys():
        log.warning("replacing a worker", rank=rank, reason=reasons[rank])
    if reasons:
        await mesh.process.call(Call(kill=Ranks(ranks=reasons)), KILL_TIMEOUT)
