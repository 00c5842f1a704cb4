"""Starts and stops the profiler on every rank.

The calls go on the step lane, since a profiler records only the thread that starts it. It holds the
GIL while it writes, so steps are kept back meanwhile.
"""

import asyncio
import operator
import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial

from executor.config.settings import Settings
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.lifecycle import Lifecycle
from executor.logs import log
from executor.tasks import Spawn
from stepring.v1.profile_pb2 import StopProfileResponse, Trace
from stepring.v1.worker_pb2 import Call, Nothing, Reply, TraceName

PREFIX = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
DEFAULT_MAX_STEPS = 200
POLL_SECONDS = 0.02
UNDO_TIMEOUT = 30.0


class Refused(Exception):
    pass


@dataclass
class _Profile:
    max_steps: int
    must_stop: bool = False
    failure: CallError | None = None  # of its start
    reached_max_steps: bool = False


class Profiling:
    def __init__(
        self, meshes: Meshes, lifecycle: Lifecycle, settings: Settings, spawn: Spawn
    ) -> None:
        self._meshes = meshes
        self._lifecycle = lifecycle
        self._settings = settings
        self._spawn = spawn
        self._profile: _Profile | None = None
        # Tasks of their own, since a caller that gives up must not leave a rank recording.
        self._recordings: list[asyncio.Task[list[Trace]]] = []

    async def start(self, prefix: str, max_steps: int) -> None:
        self._require_healthy()
        if self._is_recording:
            raise Refused("a profile is being recorded or written; stop it first")
        self._profile = profile = _Profile(max_steps or DEFAULT_MAX_STEPS)
        name = TraceName(prefix=prefix or f"stage{self._settings.stage_id}", time=int(time.time()))
        starting = self._spawn(self._start(profile, name))
        self._recordings = [self._spawn(self._record(m, profile, starting)) for m in self._meshes]
        await asyncio.shield(starting)
        if profile.failure:
            await asyncio.wait(self._recordings, timeout=UNDO_TIMEOUT)
            raise Refused(str(profile.failure))

    async def stop(self) -> StopProfileResponse:
        profile, recordings = self._profile, self._recordings
        if self._is_recording or not profile:
            self._require_healthy()
        if not profile or profile.failure:
            raise Refused("no profile is being recorded; start one first")
        profile.must_stop = True
        await asyncio.wait(recordings)
        return StopProfileResponse(
            traces=[trace for task in recordings for trace in task.result()],
            reached_max_steps=profile.reached_max_steps,
        )

    @property
    def _is_recording(self) -> bool:
        return not all(task.done() for task in self._recordings)

    def _require_healthy(self) -> None:
        if not self._settings.profile_dir:
            raise Refused("profiling is off; start the daemon with --profile-dir DIR to turn it on")
        if not self._meshes.are_healthy:
            raise Refused(f"the daemon is {self._lifecycle}; try again when it is ready")

    async def _start(self, profile: _Profile, name: TraceName) -> None:
        def start(mesh: Mesh) -> Awaitable[Outcomes]:
            call = Call(start_trace=name)
            call.start_trace.first_rank = mesh.ranks[0]
            return self._ask(call, mesh)

        outcomes = (each for _, each in sorted((await self._meshes.on_each(start)).items()))
        profile.failure = next((each for each in outcomes if isinstance(each, CallError)), None)
        if not profile.failure:
            log.info("started a profile", prefix=name.prefix, max_steps=profile.max_steps)

    async def _record(
        self, mesh: Mesh, profile: _Profile, starting: asyncio.Task[None]
    ) -> list[Trace]:
        await starting
        steps, before = mesh.batcher.steps_done, list(mesh.batcher.steps_done)
        while not (profile.must_stop or profile.failure):
            if max(map(operator.sub, steps, before)) >= profile.max_steps:
                profile.reached_max_steps = True
                break
            await asyncio.sleep(POLL_SECONDS)
        if profile.failure:
            await mesh.attempt(partial(self._ask, Call(discard_trace=Nothing())))
            return []
        outcomes = await mesh.attempt(partial(self._ask, Call(stop_trace=Nothing())))
        traces = []
        for rank_info in mesh.rank_infos:
            if isinstance(outcome := outcomes[rank_info.rank], Reply):
                log.info("wrote a trace", rank=rank_info.rank, path=outcome.message)
                traces.append(Trace(rank=rank_info.rank, node=rank_info.node, path=outcome.message))
            else:
                traces.append(Trace(rank=rank_info.rank, node=rank_info.node, error=str(outcome)))
        return traces

    async def _ask(self, call: Call, mesh: Mesh) -> Outcomes:
        with mesh.batcher.held():
            # During a recovery, this call's long deadline would hold up the rebuild's calls.
            while mesh.batcher.is_running or not mesh.is_healthy:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            return await mesh.steps.poll(call, self._settings.profile_timeout)
