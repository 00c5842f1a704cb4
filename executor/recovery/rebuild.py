"""Takes a mesh from any state to one that can take steps. A first start has no worker alive."""

import asyncio
import secrets
from contextlib import suppress

from executor.cluster.membership import Membership
from executor.dispatch.lane import CallError, Outcomes, raise_first
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.lora import Adapters
from executor.plan import Plan
from executor.tasks import Spawn, background_tasks
from stepring.v1.executor_pb2 import CODE_ABORTED, KvInfo
from stepring.v1.worker_pb2 import Call, Discard, Halt, Nothing, Ranks, Reply, Store, Weights

KILL_TIMEOUT = 30.0
FROZEN_CHECK_SECONDS = 0.2
SUSPECT = "there was no good step since the fault before"
LAYERWISE = "a layerwise pair keeps none"


class Rebuilder:
    """Each of its stages raises the CallError that ended it."""

    def __init__(
        self,
        plan: Plan,
        lifecycle: Lifecycle,
        meshes: Meshes,
        membership: Membership,
        adapters: Adapters,
        spawn: Spawn,
    ) -> None:
        self.plan = plan
        self.lifecycle = lifecycle
        self.meshes = meshes
        self.membership = membership
        self.adapters = adapters
        self.spawn = spawn
        self.kv = KvInfo()  # what schedulers were promised, once the daemon has started
        self.weights = Weights()  # those that every rank is to have
        self._settings = plan.settings

    async def rebuild(self, mesh: Mesh, is_suspect: bool) -> str:
        """One try. Gives why the KV was not kept, or "".

        If the mesh `is_suspect`, what its workers have left may be the cause of its faults.
        """
        async with background_tasks() as spawn:
            spawn(kill_frozen_meanwhile(mesh))
            if not await self.clear(mesh):
                if is_suspect:
                    discard = Discard(ranks=mesh.ranks, weights=True)
                    await mesh.process.call(Call(discard=discard), KILL_TIMEOUT)
                await self.load(mesh)
                await self.allocate(mesh, self.kv)
            await self.verify_model(mesh)
            await self.adapters.restore(mesh)
            why_not = LAYERWISE if self._settings.is_layerwise else SUSPECT if is_suspect else ""
            return await self.survey_kv(mesh, why_not)

    async def clear(self, mesh: Mesh, keep_healthy: bool = True) -> bool:
        """Brings each rank out of its pass and its collectives, or kills it.

        Returns whether the mesh can go on as it is, which needs `keep_healthy` and healthy ranks.
        """
        # A rebuild that was cut off may have left a call, behind which no clock would run.
        mesh.steps.fail_all(CallError(CODE_ABORTED, "the mesh is being rebuilt"))
        followed: Outcomes = {}
        if self.weights.version or any(mesh.nodes):
            wanted = self.weights if self.weights.version else await self.membership.first_weights()
            follow = Call(follow_weights=wanted)
            followed = await mesh.process.poll(follow, self._settings.load_timeout)
        # Killing comes between the two: only a closed connection frees a peer from a collective.
        for lane, call in (
            (mesh.recovery, Call(halt=Halt(abort=True))),
            (mesh.steps, Call(leave=Nothing())),
        ):
            outcomes = await lane.poll(call, self._settings.fault_grace)
            if not (healthy := keep_healthy and _all_healthy(outcomes)):
                await _kill_unfit(mesh, outcomes)
        raise_first(followed)
        return healthy

    async def load(self, mesh: Mesh) -> list[KvInfo]:
        """Starts the missing workers, and joins all on a new rendezvous. Gives each one's room."""
        timeout = self._settings.load_timeout
        mesh.absent.clear()
        mesh.absent.update(mesh.unreachable)
        await mesh.process.call(Call(start=Nothing()), timeout)
        rendezvous = f"{mesh.index}-{secrets.token_hex(8)}"
        if len(mesh.nodes) > 1:
            port = self._settings.rendezvous_port or 0
            store = Store(ip=self.membership.ip_of(mesh.nodes), port=port)
            rendezvous = (await mesh.steps.call(Call(host_store=store), timeout))[0].rendezvous
        return [reply.capacity for reply in await mesh.steps.call(Call(load=rendezvous), timeout)]

    async def allocate(self, mesh: Mesh, kv: KvInfo) -> list[KvInfo]:
        replies = await mesh.steps.call(Call(allocate=kv), self._settings.load_timeout)
        return [reply.capacity for reply in replies]

    async def verify_model(self, mesh: Mesh) -> None:
        """No step runs before every rank is known to have loaded the same model."""
        verify = Call(verify_model=Nothing())
        raise_first(await mesh.process.poll(verify, self._settings.load_timeout))
        await self.membership.compared(mesh.nodes)

    async def survey_kv(self, mesh: Mesh, why_not: str) -> str:
        """Offers each DP group what all of its ranks have, unless there is a reason not to.

        One rank that has lost its KV may have spoilt that of all others through the collectives.
        """
        if not mesh.batcher.last_answered:
            why_not = why_not or "no request had been answered"
        survey = Call(survey_kv=0 if why_not else mesh.batcher.last_answered)
        try:
            replies = await mesh.steps.call(survey, self._settings.step_timeout)
        except BaseException:  # a rank says only once that it has lost its KV
            for kept in mesh.batcher.kept:
                kept.forget("a recovery was cut short")
            raise
        found = [reply.counts for reply in replies]
        pairs = zip(mesh.ranks, found, strict=True)
        lacks = (f"rank {rank} {counts.why_not}" for rank, counts in pairs if counts.why_not)
        why_not, size = why_not or next(lacks, ""), len(found) // len(mesh.dp_groups)
        for group, kept in enumerate(mesh.batcher.kept):
            if why_not:
                kept.forget(why_not)
            else:
                kept.offer(found[group * size : (group + 1) * size])
        return why_not

    def grow_kv(self, blocks: int) -> None:
        """Makes the KV cache anew. Steps that are sent later find it done, being on one lane."""
        self.kv.device_blocks = blocks
        for mesh in self.meshes:
            mesh.send_or_fail(Call(allocate=self.kv), self._settings.load_timeout)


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
