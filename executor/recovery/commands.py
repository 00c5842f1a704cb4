"""What an operator can ask of every rank: MindIE's five recovery commands, and a deep probe."""

import asyncio
from collections.abc import Awaitable

from executor.config.settings import Settings
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.recovery.supervisor import Supervisor
from executor.tasks import Spawn
from executor.transfer.roles import Roles
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Nothing, Reply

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
    def __init__(
        self,
        supervisor: Supervisor,
        roles: Roles,
        lifecycle: Lifecycle,
        settings: Settings,
        spawn: Spawn,
    ) -> None:
        self._supervisor = supervisor
        self._meshes = supervisor.meshes
        self._roles = roles
        self._lifecycle = lifecycle
        self._settings = settings
        self._spawn = spawn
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

    async def probe(self) -> None:
        """Raises a CallError. Callers share one pass, so that they cannot crowd out the steps."""
        if self._lifecycle.state != pb.STATE_READY:
            raise CallError(pb.CODE_UNAVAILABLE, f"the daemon is {self._lifecycle}")
        if self._probe is None or self._probe.done():
            self._probe = self._spawn(self._meshes.on_each(self._probe_mesh))
        for rank, outcome in sorted((await asyncio.shield(self._probe)).items()):
            if isinstance(outcome, CallError):
                raise outcome
            if outcome.not_finite:
                raise CallError(pb.CODE_DATA_LOSS, f"rank {rank}: {outcome.not_finite}")

    def _on_pause(self) -> Awaitable[Outcomes]:
        return self._supervisor.pause("by a pause command", abort=True)

    def _on_pause_network(self) -> Awaitable[Outcomes]:
        return self._supervisor.pause("by a pause-network command", abort=False)

    def _on_clear_transfers(self) -> Awaitable[Outcomes]:
        self._roles.clear()
        grace = self._settings.fault_grace
        return self._meshes.on_each(
            lambda mesh: mesh.recovery.poll(Call(clear_transfers=Nothing()), grace)
        )

    async def _on_reinit(self) -> Outcomes:
        if (outcomes := await self._supervisor.reinit()) is None:
            raise WrongState(f"the reinit was overtaken: the daemon is {self._lifecycle}")
        return outcomes

    async def _on_resume(self) -> Outcomes:
        outcomes = await self._on_reinit()
        for mesh in self._meshes:
            outcomes = outcomes | mesh.absent
        if not (self._meshes.are_healthy or self._settings.on_fault == "recover"):
            return outcomes
        # Another caller's resume may have come first.
        if self._lifecycle.state == pb.STATE_PAUSED:
            self._supervisor.resume(outcomes)
        resumed = Reply(message="resumed")
        return {r: resumed if isinstance(each, Reply) else each for r, each in outcomes.items()}

    async def _probe_mesh(self, mesh: Mesh) -> Outcomes:
        result = await mesh.send_or_fail(Call(probe=Nothing()), mesh.step_timeout)
        if isinstance(result, CallError):
            raise result
        return result
