"""Decides when a mesh is rebuilt: at the start, and after a fault until that has proved no use."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from executor.cluster.membership import Membership
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh, MeshFault
from executor.dispatch.meshes import Meshes
from executor.errors import ConfigError, Fault
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.lora import Adapters
from executor.plan import Plan, merge_capacity
from executor.recovery import rebuild
from executor.recovery.diagnosis import diagnose, name_stragglers
from executor.tasks import Spawn, background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Halt, Nothing, Reply

KEPT_INCIDENTS = 8
MAX_RELOADS = 2  # at the start
# A mesh that has stood this long is not in a crash loop, even if it had no steps to prove it.
STABLE_SECONDS = 60.0


def backoff(attempts: int) -> float:
    """Seconds to wait after this many recoveries that no successful step has followed."""
    return 0 if attempts < 2 else min(8, 2.0 ** min(attempts - 4, 3))


@dataclass
class _Record:
    attempts: int = 0
    steps_done: int = 0  # when it last became healthy
    healthy_at: float = 0
    incident: pb.Incident | None = None  # the one that it has not yet recovered from
    task: asyncio.Task[None] | None = None


class Supervisor:
    _kv: pb.KvInfo  # from `start` on

    def __init__(
        self,
        plan: Plan,
        lifecycle: Lifecycle,
        meshes: Meshes,
        membership: Membership,
        adapters: Adapters,
        spawn: Spawn,
    ) -> None:
        self.meshes = meshes
        self.incidents: deque[pb.Incident] = deque(maxlen=KEPT_INCIDENTS)
        self._plan = plan
        self._settings = plan.settings
        self._lifecycle = lifecycle
        self._membership = membership
        self._spawn = spawn
        self._adapters = adapters
        self._pauses = 0
        self._reinit: asyncio.Task[Outcomes] | None = None
        self._records = {mesh: _Record() for mesh in meshes}

    async def start(self) -> pb.KvInfo:
        """A slave that goes away meanwhile is waited for. Any other failure ends the daemon."""
        for mesh in self.meshes:
            self._spawn(self._watch(mesh))
        reloads = 0
        while True:
            async for why in self._membership.absences(range(self._settings.nodes)):
                self._lifecycle.progress(why)
            departures = self._membership.departures
            try:
                async with background_tasks() as spawn:
                    for mesh in self.meshes:
                        spawn(rebuild.kill_frozen_meanwhile(mesh))
                    return await self._start()
            except CallError as error:
                # A slave that has another model may be the cause, and is about to be refused.
                with suppress(CallError):
                    await self._membership.compared(range(1, self._settings.nodes))
                if error.kind == Failure.KIND_MODEL_TOUCHED and reloads < MAX_RELOADS:
                    reloads += 1
                    log.warning(f"loading again: {error}")
                elif self._membership.departures == departures:
                    raise _as_fault(error) from None

    @property
    def can_serve(self) -> bool:
        """Whether any mesh takes steps, or is on its way to."""
        tasks = (record.task for record in self._records.values() if record.task)
        is_up = any(mesh.is_healthy or not mesh.faults.empty() for mesh in self.meshes)
        return is_up or not all(task.done() for task in tasks)

    def pause(self, why: str, abort: bool) -> Coroutine[object, object, Outcomes]:
        """Takes effect at once. The coroutine tells the ranks."""
        self._lifecycle.move(pb.STATE_PAUSED, why)
        self._pauses += 1
        for task in (self._reinit, *(record.task for record in self._records.values())):
            if task:
                task.cancel()
        self.meshes.end_epochs(f"the daemon is {self._lifecycle}")
        return self.meshes.on_each(
            lambda mesh: mesh.recovery.poll(
                Call(halt=Halt(abort=abort)), self._settings.fault_grace
            )
        )

    async def reinit(self) -> Outcomes | None:
        """One try for each mesh that is down. Gives None if another pause overtook it."""

        async def restart(mesh: Mesh) -> Outcomes:
            if not mesh.is_healthy:
                await self._rebuild(mesh)
            return dict.fromkeys(mesh.ranks, Reply(message="restarted"))

        # A task of its own, since a caller that gives up must not leave a mesh half rebuilt.
        if self._reinit is None or self._reinit.done():
            self._reinit = self._spawn(self.meshes.on_each(restart))
        task, pauses = self._reinit, self._pauses
        await asyncio.wait([task])
        return None if self._pauses != pauses or task.cancelled() else task.result()

    def resume(self, failures: Outcomes) -> None:
        """Ends a pause. The meshes that are not healthy go on recovering by themselves."""
        for mesh in self.meshes:
            if not mesh.is_healthy:
                error = failures[mesh.ranks[0]]
                if not isinstance(error, CallError):
                    error = CallError(pb.CODE_UNAVAILABLE, "a rank was lost during the pause")
                mesh.detail = str(error)
                self._records[mesh].task = self._spawn(self._keep_recovering(mesh, error))
        self.announce()

    def grow_kv(self, blocks: int) -> None:
        """Makes the KV cache anew. Steps that are sent later find it done, being on one lane."""
        self._kv.device_blocks = blocks
        for mesh in self.meshes:
            mesh.send_or_fail(Call(allocate=self._kv), self._settings.load_timeout)

    def announce(self) -> None:
        """Moves to the state that the meshes are in."""
        if broken := [mesh for mesh in self.meshes if not mesh.is_healthy]:
            detail = "; ".join(dict.fromkeys(mesh.detail for mesh in broken))
            groups = (group for mesh in broken for group in mesh.dp_groups)
            self._lifecycle.move(pb.STATE_RECOVERING, detail, groups)
        else:
            self._lifecycle.move(pb.STATE_READY, f"serving {self._settings.model}")

    async def _start(self) -> pb.KvInfo:
        settings, spec = self._settings, self._plan.spec

        async def load(mesh: Mesh) -> list[pb.KvInfo]:
            # A slave's workers can be there from an earlier master.
            await rebuild.clear(mesh, settings.fault_grace, keep_healthy=False)
            return await self._load(mesh)

        loading = f"loading the weights ({spec.backend} backend, {spec.device}, {spec.dtype})"
        self._lifecycle.progress(loading)
        async with background_tasks() as spawn:
            spawn(name_stragglers(self.meshes, self._lifecycle, loading))
            self._kv = kv = merge_capacity(await _gathered(map(load, self.meshes)))
        self._lifecycle.progress(
            f"making {kv.device_blocks} KV blocks of {kv.block_size} tokens, warming up"
        )
        made = await _gathered(rebuild.allocate(mesh, settings, kv) for mesh in self.meshes)
        for mesh in self.meshes:
            await self._verify_model(mesh)
        self._mark_healthy(self.meshes)
        return merge_capacity(made)

    async def _load(self, mesh: Mesh) -> list[pb.KvInfo]:
        return await rebuild.load(mesh, self._settings, self._membership.ip_of(mesh.nodes))

    async def _verify_model(self, mesh: Mesh) -> None:
        """No step runs before every rank is known to have loaded the same model."""
        outcomes = await mesh.process.poll(
            Call(verify_model=Nothing()), self._settings.load_timeout
        )
        for outcome in outcomes.values():
            if isinstance(outcome, CallError):
                raise outcome
        await self._membership.compared(mesh.nodes)

    async def _rebuild(self, mesh: Mesh) -> None:
        """One try. Raises the CallError that ended it."""
        async with background_tasks() as spawn:
            spawn(rebuild.kill_frozen_meanwhile(mesh))
            if not await rebuild.clear(mesh, self._settings.fault_grace):
                await self._load(mesh)
                await rebuild.allocate(mesh, self._settings, self._kv)
            await self._verify_model(mesh)
            await self._adapters.restore(mesh)
        self._mark_healthy([mesh])

    async def _watch(self, mesh: Mesh) -> None:
        record = self._records[mesh]
        while True:
            fault = await mesh.faults.get()
            record.incident = incident = pb.Incident(time=time.time(), cause=str(fault.error))
            self.incidents.append(incident)
            was_resumed = record.task and not record.task.done()  # since the fault
            if self._lifecycle.is_stopping and self._settings.on_fault != "recover":
                self._lifecycle.fail(Fault(str(fault.error)))
            elif self._lifecycle.state != pb.STATE_PAUSED and not was_resumed:
                record.task = self._spawn(self._handle(mesh, fault, incident))
                self.announce()

    async def _handle(self, mesh: Mesh, fault: MeshFault, incident: pb.Incident) -> None:
        error = fault.error
        if fault.call and error.code == pb.CODE_DEADLINE_EXCEEDED:
            incident.ranks.extend(await diagnose(mesh, error, fault.call, self._settings.role))
        if self._settings.on_fault == "pause":
            self._spawn(self.pause(str(error), abort=True))
        elif self._settings.on_fault == "exit":
            self._lifecycle.fail(Fault(str(error)))
        else:
            await self._keep_recovering(mesh, error)

    async def _keep_recovering(self, mesh: Mesh, error: CallError) -> None:
        try:
            await self._recover_until_healthy(mesh, error)
        except Fault as fault:
            self._lifecycle.fail(fault)
        self.announce()

    async def _recover_until_healthy(self, mesh: Mesh, error: CallError) -> None:
        record = self._records[mesh]
        stood = time.monotonic() - record.healthy_at
        if sum(mesh.batcher.steps_done) > record.steps_done or stood > STABLE_SECONDS:
            record.attempts = 0

        while not mesh.is_healthy:
            if mesh.unreachable:
                async for why in self._membership.absences(mesh.nodes):
                    self._say(mesh, why)
                record.attempts = max(0, record.attempts - 1)  # its absence was no crash
            if record.attempts >= self._settings.max_recoveries:
                raise Fault(f"{error}; giving up after {record.attempts} recoveries in a row")
            await asyncio.sleep(backoff(record.attempts))
            record.attempts += 1
            try:
                await self._rebuild(mesh)
            except CallError as again:
                if again.kind == Failure.KIND_MODEL_CHANGED:
                    raise Fault(f"{error}; cannot replace {again}") from None
                error = again
                self._say(mesh, f"try {record.attempts} failed: {error}")

    def _mark_healthy(self, meshes: Sequence[Mesh]) -> None:
        for mesh in meshes:
            # A rank may have died since its last reply.
            for error in mesh.absent.values():
                raise error
        for mesh in meshes:
            mesh.is_healthy = True
            self._adapters.prune(mesh)
            record = self._records[mesh]
            record.steps_done, record.healthy_at = sum(mesh.batcher.steps_done), time.monotonic()
            if incident := record.incident:
                incident.recovery_seconds = seconds = time.time() - incident.time
                mesh.recovery_times.observe(seconds)
                log.info("recovered", dp_groups=mesh.dp_groups, seconds=round(seconds, 3))
            record.incident = None

    def _say(self, mesh: Mesh, detail: str) -> None:
        mesh.detail = detail
        self.announce()


async def _gathered(jobs: Iterable[Coroutine[None, None, list[pb.KvInfo]]]) -> list[pb.KvInfo]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [kv for task in tasks for kv in task.result()]


def _as_fault(error: CallError) -> Fault:
    if error.kind == Failure.KIND_CONFIG:
        return ConfigError(str(error))
    remedy = "; raise --load-timeout" if error.code == pb.CODE_DEADLINE_EXCEEDED else ""
    return Fault(f"{error}{remedy}")
