"""Decides when a mesh is rebuilt: after a fault or on a command, until none can serve."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass

from executor.dispatch.lane import CallError, Outcomes, raise_first
from executor.dispatch.mesh import Mesh, MeshFault
from executor.errors import Fault
from executor.logs import log
from executor.recovery.diagnosis import diagnose
from executor.recovery.rebuild import Rebuilder
from executor.recovery.states import announce
from executor.tasks import Spawn
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Halt, Reply

KEPT_INCIDENTS = 8
# A mesh that has stood this long is not in a crash loop, even if it had no steps to prove it.
STABLE_SECONDS = 60.0
MAX_BACKOFF, MAX_CRASH_LOOP_BACKOFF = 8.0, 32.0


def backoff(attempts: int, longest: float) -> float:
    """Seconds to wait after this many recoveries that no successful step has followed."""
    return 0 if attempts < 2 else min(longest, 2.0 ** min(attempts - 4, 8))


@dataclass
class _Record:
    # Since it last did well: tries at a recovery, and faults and tries that have failed.
    attempts: int = 0
    strikes: int = 0
    steps_done: int = 0  # when it last became healthy
    incident: pb.Incident | None = None  # the one that it has not yet recovered from
    task: asyncio.Task[None] | None = None


class Supervisor:
    def __init__(self, rebuilder: Rebuilder, spawn: Spawn) -> None:
        self.meshes = meshes = rebuilder.meshes
        self.incidents: deque[pb.Incident] = deque(maxlen=KEPT_INCIDENTS)
        self._rebuilder = rebuilder
        self._settings = rebuilder.plan.settings
        self._lifecycle = rebuilder.lifecycle
        self._spawn = spawn
        self._pauses = 0
        self._reinit: asyncio.Task[Outcomes] | None = None
        self._records = {mesh: _Record() for mesh in meshes}
        for mesh in meshes:
            spawn(self._watch(mesh))

    @property
    def can_serve(self) -> bool:
        """Whether any mesh takes steps, or is on its way to."""
        tasks = (each.task for mesh, each in self._records.items() if not mesh.in_crash_loop)
        is_up = any(mesh.is_healthy or not mesh.faults.empty() for mesh in self.meshes)
        return is_up or any(task and not task.done() for task in tasks)

    def pause(self, why: str, abort: bool) -> Coroutine[object, object, Outcomes]:
        """Takes effect at once. The coroutine tells the ranks."""
        self._lifecycle.move(pb.STATE_PAUSED, why)
        self._pauses += 1
        for task in (self._reinit, *(record.task for record in self._records.values())):
            if task:
                task.cancel()
        for mesh in self.meshes:
            if mesh.is_healthy:
                self._forgive(mesh)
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
                self._records[mesh].attempts, mesh.in_crash_loop = 0, False
                error = failures[mesh.ranks[0]]
                if not isinstance(error, CallError):
                    error = CallError(pb.CODE_UNAVAILABLE, "a rank was lost during the pause")
                mesh.detail = str(error)
                self._records[mesh].task = self._spawn(self._keep_recovering(mesh, error))
        self.announce()

    def announce(self) -> None:
        announce(self.meshes, self._lifecycle, self._settings.model)

    def mark_healthy(self, meshes: Sequence[Mesh]) -> None:
        """Raises the CallError of a rank that has died since its last reply."""
        for mesh in meshes:
            raise_first(mesh.absent)
        for mesh in meshes:
            mesh.become_healthy()
            self._rebuilder.adapters.prune(mesh)
            self._records[mesh].steps_done = sum(mesh.batcher.steps_done)

    async def _rebuild(self, mesh: Mesh) -> None:
        """One try. Raises the CallError that ended it."""
        record = self._records[mesh]
        try:
            kv_lost = await self._rebuilder.rebuild(mesh, is_suspect=record.strikes > 1)
            self.mark_healthy([mesh])
        except CallError:
            record.strikes += 1
            raise
        if incident := record.incident:
            incident.recovery_seconds = seconds = time.time() - incident.time
            incident.kv_lost = kv_lost
            mesh.recovery_times.observe(seconds)
            mesh.kv_losses += bool(kv_lost)
            kv = f"lost: {kv_lost}" if kv_lost else "kept"
            log.info("recovered", dp_groups=mesh.dp_groups, seconds=round(seconds, 3), kv=kv)
        record.incident = None

    def _forgive(self, mesh: Mesh) -> None:
        """As a healthy spell ends: if it went well, what came before is forgotten."""
        record, stood = self._records[mesh], time.monotonic() - mesh.healthy_at
        if sum(mesh.batcher.steps_done) > record.steps_done or stood > STABLE_SECONDS:
            record.attempts = record.strikes = 0

    async def _watch(self, mesh: Mesh) -> None:
        record = self._records[mesh]
        while True:
            fault = await mesh.faults.get()
            self._forgive(mesh)
            record.strikes += 1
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
        while not mesh.is_healthy:
            if record.attempts >= self._settings.max_recoveries and not mesh.unreachable:
                self._give_up(mesh, str(error), f"after {record.attempts} recoveries in a row")
            longest = MAX_CRASH_LOOP_BACKOFF if mesh.in_crash_loop else MAX_BACKOFF
            if mesh.unreachable:
                await self._wait_for_nodes(mesh)
                record.attempts = max(0, record.attempts - 1)  # its absence was no crash
                longest = MAX_BACKOFF
            await asyncio.sleep(backoff(record.attempts, longest))
            record.attempts += 1
            try:
                await self._rebuild(mesh)
            except CallError as again:
                if again.kind == Failure.KIND_MODEL_CHANGED:
                    self._give_up(mesh, f"{error}; cannot replace {again}")
                error = again
                self._say(mesh, f"try {record.attempts} failed: {error}")

    async def _wait_for_nodes(self, mesh: Mesh) -> None:
        while mesh.unreachable:
            try:
                async for why in self._rebuilder.membership.absences(mesh.nodes):
                    self._say(mesh, why)
            except Fault as fault:
                self._give_up(mesh, str(fault))
            else:
                return

    def _give_up(self, mesh: Mesh, why: str, when: str = "") -> None:
        """Ends the daemon only if no other mesh may serve. Otherwise the tries go on."""
        if all(other.in_crash_loop for other in self.meshes if other is not mesh):
            raise Fault(f"{why}; giving up {when}" if when else why)
        if not mesh.in_crash_loop:
            mesh.in_crash_loop = True
            log.error(
                f"a crash loop; the other DP groups serve on: {why}", dp_groups=mesh.dp_groups
            )

    def _say(self, mesh: Mesh, detail: str) -> None:
        mesh.detail = detail
        self.announce()
