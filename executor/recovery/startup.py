"""The first start: all meshes load together, and agree on the size of the KV cache."""

from contextlib import suppress

from executor.dispatch.lane import CallError
from executor.dispatch.mesh import Mesh
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.plan import merge_capacity
from executor.recovery.diagnosis import name_stragglers
from executor.recovery.rebuild import Rebuilder, kill_frozen_meanwhile
from executor.recovery.supervisor import Supervisor
from executor.tasks import all_of, background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Failure

MAX_RELOADS = 2


async def start(rebuilder: Rebuilder, supervisor: Supervisor) -> pb.KvInfo:
    """A slave that goes away meanwhile is waited for. Any other failure ends the daemon."""
    membership, nodes, reloads = rebuilder.membership, range(rebuilder.plan.settings.nodes), 0
    while True:
        async for why in membership.absences(nodes):
            rebuilder.lifecycle.progress(why)
        departures = membership.departures
        try:
            kv = await _try_once(rebuilder)
            supervisor.mark_healthy(rebuilder.meshes)
        except CallError as error:
            # A slave that has another model may be the cause, and is about to be refused.
            with suppress(CallError):
                await membership.compared(nodes)
            if error.kind == Failure.KIND_MODEL_TOUCHED and reloads < MAX_RELOADS:
                reloads += 1
                log.warning(f"loading again: {error}")
            elif membership.departures == departures:
                raise _as_fault(error) from None
        else:
            rebuilder.kv.CopyFrom(kv)
            return kv


async def _try_once(rebuilder: Rebuilder) -> pb.KvInfo:
    meshes, lifecycle, spec = rebuilder.meshes, rebuilder.lifecycle, rebuilder.plan.spec

    async def load(mesh: Mesh) -> list[pb.KvInfo]:
        # A slave's workers can be there from an earlier master.
        await rebuilder.clear(mesh, keep_healthy=False)
        return await rebuilder.load(mesh)

    loading = f"loading the weights ({spec.backend} backend, {spec.device}, {spec.dtype})"
    lifecycle.progress(loading)
    async with background_tasks() as spawn:
        for mesh in meshes:
            spawn(kill_frozen_meanwhile(mesh))
        naming = spawn(name_stragglers(meshes, lifecycle, loading))
        kv = merge_capacity([each for ranks in await all_of(map(load, meshes)) for each in ranks])
        naming.cancel()
        lifecycle.progress(
            f"making {kv.device_blocks} KV blocks of {kv.block_size} tokens, warming up"
        )
        made = await all_of(rebuilder.allocate(mesh, kv) for mesh in meshes)
        for mesh in meshes:
            await rebuilder.verify_model(mesh)
        await rebuilder.adapters.load_declared()
        for mesh in meshes:
            await rebuilder.survey_kv(mesh, "the daemon has just started")
    return merge_capacity([each for ranks in made for each in ranks])


def _as_fault(error: CallError) -> Fault:
    if error.kind == Failure.KIND_CONFIG:
        return ConfigError(str(error))
    remedy = "; raise --load-timeout" if error.code == pb.CODE_DEADLINE_EXCEEDED else ""
    return Fault(f"{error}{remedy}")
