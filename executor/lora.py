"""The LoRA adapters that the instance has: on every rank of every mesh, or on none.

Ranks first stage an adapter, on the control lane, which changes nothing. Only if all have read the
same weights is it added, by a call on the step lane.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePath

from executor.config.lora_modules import NAME_RULE, is_valid_name
from executor.dispatch.lane import CallError, Outcomes
from executor.dispatch.mesh import Mesh
from executor.dispatch.meshes import Meshes
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.plan import Plan
from executor.tasks import Spawn
from stepring.v1 import lora_pb2 as pb
from stepring.v1.executor_pb2 import (
    CODE_DEADLINE_EXCEEDED,
    CODE_INVALID_ARGUMENT,
    CODE_UNAVAILABLE,
    Adapter,
    Info,
)
from stepring.v1.worker_pb2 import Call, LoraChange

MAX_PATH = 4000
KEPT_LOST = 8
ASK_TIMEOUT = 4.0
RESUME_SECONDS = 1.0


class Refused(Exception):
    def __init__(self, outcome: pb.LoraOutcome.ValueType, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class Adapters:
    def __init__(self, plan: Plan, meshes: Meshes, info: Info, spawn: Spawn) -> None:
        """It keeps the adapters in `info` up to date."""
        self._info = info
        self._settings = plan.settings
        self._rank_infos = plan.topology.rank_infos
        self._slots = 0 if plan.settings.is_layerwise else plan.spec.max_loras
        self._meshes = meshes
        self._spawn = spawn
        self._loaded: dict[str, pb.LoraAdapter] = {}
        self._lost: deque[pb.LostLora] = deque(maxlen=KEPT_LOST)
        self._coming: set[str] = set()  # each holds a slot, which bounds the queue at `_turn`
        self._turn = asyncio.Lock()
        self._adding: list[pb.LoraAdapter] = []  # the one that only some meshes may have yet
        self._rebuilds = 0
        self._restored_at = 0.0

    def listing(self) -> pb.LoraList:
        return pb.LoraList(
            adapters=self._loaded.values(),
            lost=self._lost,
            max_loras=self._slots,
            max_lora_rank=self._settings.max_lora_rank,
        )

    async def load(self, name: str, path: str) -> pb.LoraAdapter:
        """Raises Refused, or a CallError."""
        self._check_load(name, path)
        self._coming.add(name)
        # A task of its own, since a caller that gives up must not leave it on some ranks only.
        outcome = await asyncio.shield(self._spawn(self._load_in_turn(name, path)))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def load_declared(self) -> None:
        """Part of each try at the first start. Raises a Fault, or the CallError of a lost rank."""
        self._loaded.clear()
        for name, path in self._settings.lora_modules.items():
            try:
                adapter = await self._stage(pb.LoraAdapter(name=name, path=path), self._meshes)
            except Refused as refused:
                kind = Fault if refused.outcome == pb.LORA_OUTCOME_FAILED else ConfigError
                raise kind(f"lora_modules: the adapter {name!r}: {refused}") from None
            self._loaded[name] = adapter
            for mesh in self._meshes:
                await mesh.steps.call(self._change(add=adapter), self._settings.step_timeout)
            log.info("loaded an adapter", name=name, path=path, digest=adapter.digest)
        self._publish()

    async def unload(self, name: str, force: bool) -> pb.LoraAdapter:
        """Raises Refused."""
        self._check_enabled()
        if force or name not in self._loaded:
            return self._remove(name)
        rebuilds = self._rebuilds
        # After a fault, schedulers need a moment to add their sequences again.
        await asyncio.sleep(self._restored_at + RESUME_SECONDS - time.monotonic())
        if self._had_fault(rebuilds):
            raise Refused(
                pb.LORA_OUTCOME_IN_USE,
                f"not all ranks are serving, and requests may be waiting to go on with {name!r}. "
                "Try again once the daemon is ready, or end them with --force",
            )
        with ExitStack() as stack:
            for mesh in self._meshes:
                stack.enter_context(mesh.batcher.held())
            await self._require_unused(name)
            return self._remove(name)

    def _remove(self, name: str) -> pb.LoraAdapter:
        if name not in self._loaded:
            raise Refused(pb.LORA_OUTCOME_UNKNOWN_NAME, f"no adapter {name!r:.220} is loaded")
        adapter = self._loaded.pop(name)
        self._publish()
        log.info("unloaded an adapter", name=name)
        return adapter

    async def restore(self, mesh: Mesh) -> None:
        """Gives a rebuilt mesh's new workers the adapters. Raises the CallError of a lost rank."""
        self._rebuilds += 1
        for adapter in list(self._loaded.values()):
            try:
                await self._stage(adapter, [mesh])
            except Refused as refused:
                if self._loaded.pop(adapter.name, None):
                    self._lost.append(pb.LostLora(adapter=adapter, cause=str(refused)))
                    self._publish()
                    log.error("lost an adapter", name=adapter.name, cause=str(refused))
            if adapter.name in self._loaded:
                await mesh.steps.call(self._change(add=adapter), self._settings.step_timeout)
        self._restored_at = time.monotonic()

    def prune(self, mesh: Mesh) -> None:
        """Has a healthy mesh drop all that is not loaded, ahead of any step that is sent later."""
        if self._slots and mesh.is_healthy:
            mesh.send_or_fail(self._change(), mesh.step_timeout)

    def _had_fault(self, rebuilds: int) -> bool:
        """Whether a mesh is down, or has recovered since there were that many rebuilds."""
        return self._rebuilds != rebuilds or not self._meshes.are_healthy

    def _check_enabled(self) -> None:
        if self._settings.is_layerwise:
            role = self._settings.role
            raise Refused(pb.LORA_OUTCOME_DISABLED, f"--role {role} does not support LoRA")
        if not self._slots:
            message = "this daemon takes no adapters. Start it with --max-loras 1 or more"
            raise Refused(pb.LORA_OUTCOME_DISABLED, message)

    def _check_load(self, name: str, path: str) -> None:
        self._check_enabled()
        if not is_valid_name(name):
            raise CallError(CODE_INVALID_ARGUMENT, f"name: {NAME_RULE}")
        if name == self._info.model.name:
            message = f"{name!r} is the model's own name. Choose another"
            raise Refused(pb.LORA_OUTCOME_DUPLICATE_NAME, message)
        if name in self._loaded or name in self._coming:
            message = f"the name {name!r} is taken. Unload that adapter, or choose another name"
            raise Refused(pb.LORA_OUTCOME_DUPLICATE_NAME, message)
        if len(self._loaded) + len(self._coming) >= self._slots:
            message = f"all {self._slots} slots are taken. Unload an adapter, or raise --max-loras"
            raise Refused(pb.LORA_OUTCOME_SLOTS_FULL, message)
        if len(path) > MAX_PATH or "\0" in path or not PurePath(path).is_absolute():
            raise Refused(pb.LORA_OUTCOME_BAD_PATH, f"{path!r:.220} is not an absolute path")

    async def _load_in_turn(self, name: str, path: str) -> pb.LoraAdapter | Exception:
        async with self._turn:
            try:
                adapter = await self._stage_and_add(pb.LoraAdapter(name=name, path=path))
            except (Refused, CallError) as error:
                log.warning("did not load an adapter", name=name, cause=str(error))
                self._take_back(name)
                return error
            finally:
                self._coming.discard(name)
            self._loaded[name], self._adding = adapter, []
            others = (lost for lost in self._lost if lost.adapter.name != name)
            self._lost = deque(others, KEPT_LOST)
            self._publish()
            log.info("loaded an adapter", name=name, path=path, digest=adapter.digest)
            return adapter

    async def _stage_and_add(self, wanted: pb.LoraAdapter) -> pb.LoraAdapter:
        rebuilds = self._rebuilds

        def require_no_fault() -> None:
            if self._had_fault(rebuilds):
                raise CallError(CODE_UNAVAILABLE, "not all ranks are serving; try again once ready")

        require_no_fault()
        adapter = await self._stage(wanted, self._meshes)
        require_no_fault()
        self._adding = [adapter]
        answers = [
            mesh.send_or_fail(self._change(add=adapter), mesh.step_timeout) for mesh in self._meshes
        ]
        for answer in await asyncio.gather(*answers):
            if isinstance(answer, CallError):
                raise CallError(CODE_UNAVAILABLE, str(answer))
        require_no_fault()
        return adapter

    async def _stage(self, wanted: pb.LoraAdapter, meshes: Sequence[Mesh]) -> pb.LoraAdapter:
        timeout = self._settings.lora_timeout
        polls = (mesh.control.poll(Call(stage_lora=wanted), timeout) for mesh in meshes)
        try:
            outcomes = {
                r: each for part in await asyncio.gather(*polls) for r, each in part.items()
            }
        except CallError as error:
            raise CallError(CODE_UNAVAILABLE, str(error)) from None
        for each in outcomes.values():
            if isinstance(each, CallError) and each.code == CODE_UNAVAILABLE:
                raise each
        return self._agreed(outcomes)

    def _agreed(self, outcomes: Outcomes) -> pb.LoraAdapter:
        found: dict[str, tuple[int, pb.LoraAdapter]] = {}
        for rank, each in sorted(outcomes.items()):
            if isinstance(each, CallError):
                hint = "; raise --lora-timeout" if each.code == CODE_DEADLINE_EXCEEDED else ""
                raise Refused(pb.LORA_OUTCOME_FAILED, f"the adapter was not read: {each}{hint}")
            node = self._rank_infos[rank].node
            if each.staged.outcome != pb.LORA_OUTCOME_DONE:
                where = f"on node {node}: " if self._settings.nodes > 1 else ""
                raise Refused(each.staged.outcome, where + each.staged.message)
            found.setdefault(each.staged.adapter.digest, (node, each.staged.adapter))
        (node, adapter), *others = found.values()
        if others:
            other = others[0][0]
            how = f"differs between nodes {node} and {other}" if other != node else "is changing"
            message = f"{adapter.path} {how}. Every rank must find the same files there"
            raise Refused(pb.LORA_OUTCOME_BAD_PATH, message)
        return adapter

    def _take_back(self, name: str) -> None:
        was_sent, self._adding = self._adding, []
        for mesh in self._meshes:
            if mesh.is_healthy:
                mesh.control.send(Call(unstage_lora=name), ASK_TIMEOUT, lambda _: None)
            if was_sent:
                self.prune(mesh)

    async def _require_unused(self, name: str) -> None:
        """Counts behind the steps that were sent. The caller must keep back all later ones."""
        try:
            async with asyncio.timeout(ASK_TIMEOUT):
                timeout = self._settings.step_timeout
                calls = (
                    mesh.steps.call(Call(count_lora_users=name), timeout) for mesh in self._meshes
                )
                users = sum(each.users for part in await asyncio.gather(*calls) for each in part)
        except (TimeoutError, CallError):
            message = f"a rank did not say whether {name!r} is in use. Try again, or use --force"
            raise Refused(pb.LORA_OUTCOME_FAILED, message) from None
        if users:
            raise Refused(
                pb.LORA_OUTCOME_IN_USE,
                f"{name!r} is in use by {users} sequence{'s' * (users > 1)}. "
                "Try again later, or end them with --force",
            )

    def _publish(self) -> None:
        del self._info.adapters[:]
        self._info.adapters.extend(map(_named, self._loaded.values()))
        for mesh in self._meshes:
            self.prune(mesh)

    def _change(self, add: pb.LoraAdapter | None = None) -> Call:
        keep = map(_named, [*self._loaded.values(), *self._adding])
        return Call(change_loras=LoraChange(keep=keep, add=_named(add) if add else None))


def _named(adapter: pb.LoraAdapter) -> Adapter:
    return Adapter(name=adapter.name, digest=adapter.digest)
