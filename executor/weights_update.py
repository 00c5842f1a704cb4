"""Replaces the weights on all ranks of all nodes, or on none.

Nodes check and hash the folder while the old weights serve. Then the streams are drained, and each
rank loads the new weights beside the old. Only if all have, with no fault between, does the master
commit. A rank that has not heard the outcome is unfit, and a rebuild gives its node the master's.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence

from executor.dispatch.dp_group import DpGroup
from executor.dispatch.lane import CallError, Outcomes, raise_first
from executor.dispatch.mesh import Mesh
from executor.errors import Fault
from executor.logs import log
from executor.pool.weights import NodeWeights
from executor.recovery.rebuild import Rebuilder
from executor.transfer.roles import Roles
from stepring.identity.parts import WEIGHTS, fingerprint
from stepring.timeouts import DRAIN_SECONDS
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, NewWeights, Nothing, StagedWeights, Weights

MAX_DRAIN_SECONDS = 86400
POLL_SECONDS = 0.01
# After these a rank has its old weights back, and serves on.
HARMLESS = (Failure.KIND_CONFIG, Failure.KIND_OUT_OF_MEMORY)


class WeightsUpdates:
    def __init__(
        self,
        rebuilder: Rebuilder,
        own: NodeWeights,
        groups: Sequence[DpGroup],
        roles: Roles,
        info: pb.Info,
    ) -> None:
        """It keeps the model's identity in `info` up to date."""
        self.status = pb.WeightsStatus()
        self._rebuilder = rebuilder
        self._meshes = rebuilder.meshes
        self._lifecycle = rebuilder.lifecycle
        self._settings = rebuilder.plan.settings
        self._own = own
        self._groups = groups
        self._roles = roles
        self._info = info

    async def update(self, request: pb.UpdateWeightsRequest) -> pb.UpdateWeightsResponse:
        """Raises a CallError, and then the old weights serve on."""
        self._check(request)
        self.status.stage = "checking the new weights"
        # A task of its own, since a caller that gives up must not leave the ranks differing.
        outcome = await asyncio.shield(self._rebuilder.spawn(self._outcome(request)))
        if isinstance(outcome, CallError):
            raise outcome
        return outcome

    def _check(self, request: pb.UpdateWeightsRequest) -> None:
        if not self._settings.weights_dir:
            why = "updates are off; start the daemon with --weights-dir ROOT to turn them on"
        elif self.status.stage:
            why = f"another update is {self.status.stage}"
        elif self._lifecycle.state != pb.STATE_READY:
            why = f"the daemon is {self._lifecycle}"
        elif not 0 <= request.drain_seconds <= MAX_DRAIN_SECONDS:
            message = f"drain_seconds: must be from 0 to {MAX_DRAIN_SECONDS}"
            raise CallError(pb.CODE_INVALID_ARGUMENT, message)
        else:
            return
        raise CallError(pb.CODE_FAILED_PRECONDITION, why)

    async def _outcome(
        self, request: pb.UpdateWeightsRequest
    ) -> pb.UpdateWeightsResponse | CallError:
        try:
            weights, staged = await self._stage(request.path)
            self.status.stage, began = "waiting for running requests", time.monotonic()
            self._lifecycle.show_weights_update(True)
            await self._drain(request.drain_seconds or DRAIN_SECONDS)
            self.status.stage, drained = "loading the new weights", time.monotonic()
            await self._switch(weights, staged)
        except CallError as error:
            self.status.failures += 1
            log.warning("did not update the weights", path=request.path[:200], cause=str(error))
            return _as_refusal(error)
        finally:
            self.status.stage = ""
            self._lifecycle.show_weights_update(False)
        model = self._info.model
        log.info("updated the weights", path=weights.path, identity=model.weights_fingerprint)
        return pb.UpdateWeightsResponse(
            model=model, drain_seconds=drained - began, switch_seconds=time.monotonic() - drained
        )

    async def _stage(self, path: str) -> tuple[Weights, dict[int, StagedWeights]]:
        try:
            # Other nodes get it without links, so that `latest` cannot come to mean another folder.
            root, folder = await self._own.locate(path)
        except Fault as fault:
            raise _unfit(str(fault)) from None
        weights = Weights(path=str(folder.relative_to(root)), version=secrets.randbits(63) + 1)
        staged = await self._stage_on_nodes(weights)
        weights.hash, timeout = staged[0].hash, self._settings.load_timeout
        for rank_info in self._rebuilder.plan.topology.rank_infos:
            if staged[rank_info.rank].hash != weights.hash:
                raise _unfit(f"{weights.path} differs between nodes 0 and {rank_info.node}")
        checked = await self._meshes.on_each(
            lambda mesh: mesh.control.poll(Call(check_weights=_for(mesh, weights, staged)), timeout)
        )
        raise_first(checked)
        return weights, staged

    async def _stage_on_nodes(self, weights: Weights) -> dict[int, StagedWeights]:
        outcomes = await self._meshes.on_each(
            lambda mesh: mesh.process.poll(Call(stage_weights=weights), self._settings.load_timeout)
        )
        return {rank: reply.staged_weights for rank, reply in raise_first(outcomes).items()}

    async def _drain(self, seconds: float) -> None:
        """Also waits for a recovery, since running requests outlast a fault."""
        deadline = time.monotonic() + seconds
        while True:
            held = [f"DP group {g.number} is held by {g.holder}" for g in self._groups if g.holder]
            if self._lifecycle.state not in (pb.STATE_READY, pb.STATE_RECOVERING):
                raise CallError(pb.CODE_ABORTED, f"the daemon is {self._lifecycle}")
            if not held and self._meshes.are_healthy:
                return
            if time.monotonic() > deadline and not held:
                raise CallError(pb.CODE_ABORTED, f"the daemon is {self._lifecycle}")
            if time.monotonic() > deadline:
                raise _NotDrained(f"after {seconds:g} s, {' and '.join(held)}")
            await asyncio.sleep(POLL_SECONDS)

    async def _switch(self, weights: Weights, staged: dict[int, StagedWeights]) -> None:
        # With no stream, only a fault or a pause ends an epoch.
        epochs = [group.epoch.number for group in self._groups]

        def require_no_fault() -> None:
            if epochs != [group.epoch.number for group in self._groups]:
                raise CallError(pb.CODE_ABORTED, "a fault or a pause came between")

        try:
            loaded = await self._meshes.on_each(
                lambda mesh: self._load(mesh, _for(mesh, weights, staged))
            )
            raise_first(loaded)
            require_no_fault()
            probed = await self._meshes.on_each(
                lambda mesh: self._require(mesh, Call(probe=Nothing()))
            )
            for reply in raise_first(probed).values():
                if reply.not_finite:
                    raise _unfit(f"with the new weights, {reply.not_finite}")
            await self._stage_on_nodes(weights)  # the files were the same all the while
            require_no_fault()
        except CallError:
            await self._meshes.on_each(lambda mesh: self._require(mesh, Call(settle_weights=False)))
            raise
        self._commit(weights, staged[0].stamp)
        await self._meshes.on_each(lambda mesh: self._tell_commit(mesh, weights))

    async def _load(self, mesh: Mesh, new: NewWeights) -> Outcomes:
        self._require_healthy(mesh)
        call = Call(load_weights=new)
        outcomes = await mesh.steps.poll(call, self._settings.load_timeout)
        for each in outcomes.values():
            if isinstance(each, CallError) and each.kind not in HARMLESS:
                mesh.on_step_error(each, call)
        return outcomes

    def _commit(self, weights: Weights, stamp: str) -> None:
        """From here on, a fault leads to the new weights."""
        self._rebuilder.weights = weights
        self._rebuilder.membership.has_new_weights = True
        model = self._info.model
        model.identity_parts[WEIGHTS] = weights.hash
        model.weights_fingerprint = fingerprint(model.identity_parts)
        model.weights_updates += 1
        self._info.files_stamp, self.status.path = stamp, weights.path
        self._roles.change_identity(model.identity_parts)

    async def _tell_commit(self, mesh: Mesh, weights: Weights) -> Outcomes:
        self._require_healthy(mesh)
        call = Call(commit_weights=weights)
        try:
            await mesh.process.call(call, self._settings.load_timeout)
        except CallError as error:
            mesh.on_step_error(error, call)
        return await self._require(mesh, Call(settle_weights=True))

    async def _require(self, mesh: Mesh, call: Call) -> Outcomes:
        """A failure is a fault. A mesh that is down has no need of it."""
        self._require_healthy(mesh)
        outcomes = await mesh.send_or_fail(call, self._settings.load_timeout)
        if isinstance(outcomes, CallError):
            raise outcomes
        return outcomes

    def _require_healthy(self, mesh: Mesh) -> None:
        if not mesh.is_healthy:
            raise CallError(pb.CODE_ABORTED, f"the daemon is {self._lifecycle}")


class _NotDrained(CallError):
    def __init__(self, message: str) -> None:
        super().__init__(pb.CODE_DEADLINE_EXCEEDED, message)


def _for(mesh: Mesh, weights: Weights, staged: dict[int, StagedWeights]) -> NewWeights:
    return NewWeights(folders=[staged[rank].folder for rank in mesh.ranks], version=weights.version)


def _unfit(message: str) -> CallError:
    return CallError(pb.CODE_INVALID_ARGUMENT, message, kind=Failure.KIND_CONFIG)


def _as_refusal(error: CallError) -> CallError:
    if error.kind == Failure.KIND_CONFIG:
        code = pb.CODE_INVALID_ARGUMENT
    elif error.kind == Failure.KIND_OUT_OF_MEMORY:
        code = pb.CODE_RESOURCE_EXHAUSTED
    else:
        code = error.code if isinstance(error, _NotDrained) else pb.CODE_ABORTED
    return CallError(code, f"the weights were not replaced: {error}")
