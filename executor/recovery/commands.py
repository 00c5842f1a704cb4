"""What an operator can ask of every rank: MindIE's five recovery commands, and a deep probe."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from executor.config.settings import Settings
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.recovery.supervisor import Supervisor
from executor.tasks import Spawn
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Halt, Nothing, Reply

_PAUSABLE = (pb.STATE_READY, pb.STATE_RECOVERING, pb.STATE_PAUSED)
ALLOWED_IN = {
    pb.RECOVERY_COMMAND_PAUSE: _PAUSABLE,
    pb.RECOVERY_COMMAND_PAUSE_NETWORK: _PAUSABLE,
    pb.RECOVERY_COMMAND_CLEAR_TRANSFERS: (pb.STATE_READY, pb.STATE_PAUSED),
    pb.RECOVERY_COMMAND_REINIT: (pb.STATE_PAUSED,),
    pb.RECOVERY_COMMAND_RESUME: (pb.STATE_PAUSED,),
}


class WrongState(Exception):
    pass


class Commands:
    clear_transfers: Callable[[], None]  # the daemon's own part of that command

    def __init__(
        self, supervisor: Supervisor, lifecycle: Lifecycle, settings: Settings, spawn: Spawn
    ) -> None:
        self._supervisor = supervisor
        self._meshes = supervisor.meshes
        self._lifecycle = lifecycle
        self._settings = settings
        self._spawn = spawn
        self._pauses = 0
        self._reinit: asyncio.Task[Outcomes] | None = None
        self._probe: asyncio.Task[Outcomes] | None = None

    async def run(self, command: pb.RecoveryCommand.ValueType) -> pb.RecoverResponse:
        name = pb.RecoveryCommand.Name(command).removeprefix("RECOVERY_COMMAND_").lower()
        if self._lifecycle.state not in ALLOWED_IN[command]:
            raise WrongState(f"cannot {name.replace('_', '-')}: the daemon is {self._lifecycle}")
        log.info("got a recovery command", command=name)
        outcomes: Outcomes = await getattr(self, f"_on_{name}")()
        results = [
            pb.DeviceResult(
                rank=rank_info.rank,
                node=rank_info.node,
                device_id=rank_info.device_id,
                ok=isinstance(outcome := outcomes[rank_info.rank], Reply),
                message=outcome.message if isinstance(outcome, Reply) else str(outcome),
            )
            for mesh in self._meshes
            for rank_info in mesh.rank_infos
        ]
        return pb.RecoverResponse(results=results, state=self._lifecycle.state)

    def pause_after(self, error: CallError) -> None:
        self._spawn(self._pause(str(error), abort=True))

    async def probe(self) -> None:
        """Raises a CallError. Callers share one pass, so that they cannot crowd out the steps."""
        if self._lifecycle.state != pb.STATE_READY:
            raise CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self._lifecycle}")
        if self._probe is None or self._probe.done():
            self._probe = self._spawn(self._on_each_mesh(self._probe_mesh))
        for outcome in (await asyncio.shield(self._probe)).values():
            if isinstance(outcome, CallError):
                raise outcome

    def _on_pause(self) -> Awaitable[Outcomes]:
        return self._pause("by a pause command", abort=True)

    def _on_pause_network(self) -> Awaitable[Outcomes]:
        return self._pause("by a pause-network command", abort=False)

    def _on_clear_transfers(self) -> Awaitable[Outcomes]:
        self.clear_transfers()
        return self._poll(clear_transfers=Nothing())

    async def _on_reinit(self) -> Outcomes:
        # A task of its own, since a caller that gives up must not leave a mesh half rebuilt.
        if self._reinit is None or self._reinit.done():
            self._reinit = self._spawn(self._on_each_mesh(self._recover))
        task, pauses = self._reinit, self._pauses
        await asyncio.wait([task])
        if self._pauses != pauses or task.cancelled():
            raise WrongState(f"the reinit was overtaken: the daemon is {self._lifecycle}")
        return task.result()

    async def _on_resume(self) -> Outcomes:
        outcomes = await self._on_reinit()
        for mesh in self._meshes:
            outcomes = outcomes | mesh.absent
        recovered = all(mesh.is_healthy for mesh in self._meshes)
        if not (recovered or self._settings.on_fault == "recover"):
            return outcomes
        # Another caller's resume may have come first.
        if self._lifecycle.state == pb.STATE_PAUSED:
            self._supervisor.resume(outcomes)
        resumed = Reply(message="resumed")
        return {r: resumed if isinstance(each, Reply) else each for r, each in outcomes.items()}

    def _pause(self, why: str, abort: bool) -> Coroutine[Any, Any, Outcomes]:
        """Takes effect at once. The coroutine tells the ranks."""
        self._lifecycle.move(pb.STATE_PAUSED, why)
        self._pauses += 1
        self._supervisor.stop_recovering()
        if self._reinit:
            self._reinit.cancel()
        for mesh in self._meshes:
            mesh.end_epochs(CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self._lifecycle}"))
        return self._poll(halt=Halt(abort=abort))

    async def _poll(self, **body: Any) -> Outcomes:
        grace = self._settings.fault_grace
        return await self._on_each_mesh(lambda mesh: mesh.recovery.poll(Call(**body), grace))

    async def _recover(self, mesh: Mesh) -> Outcomes:
        if not mesh.is_healthy:
            await self._supervisor.recover(mesh)
        return dict.fromkeys(mesh.ranks, Reply(message="restarted"))

    async def _probe_mesh(self, mesh: Mesh) -> Outcomes:
        call = Call(probe=Nothing())
        try:
            await mesh.steps.call(call, self._settings.step_timeout)
        except CallError as error:
            mesh.on_step_error(error, call)
            raise
        return {}

    async def _on_each_mesh(self, job: Callable[[Mesh], Awaitable[Outcomes]]) -> Outcomes:
        async def attempt(mesh: Mesh) -> Outcomes:
            try:
                return await job(mesh)
            except CallError as error:
                return dict.fromkeys(mesh.ranks, error)

        parts = await asyncio.gather(*map(attempt, self._meshes))
        return {rank: outcome for part in parts for rank, outcome in part.items()}
