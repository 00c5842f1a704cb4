"""The calls that have one request and one response, written once for both clients."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from stepring.errors import StepringError
from stepring.timeouts import (
    CALL_TIMEOUT,
    DRAIN_SECONDS,
    GRAMMAR_TIMEOUT,
    IMAGES_TIMEOUT,
    PROFILE_TIMEOUT,
    RECOVER_TIMEOUT,
    STEP_TIMEOUT,
)
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import lora_pb2, transfer_pb2
from stepring.v1.executor_pb2_grpc import AdminStub, ExecutorStub
from stepring.v1.lora_pb2_grpc import LoraStub
from stepring.v1.profile_pb2 import StartProfileRequest, StopProfileRequest, StopProfileResponse
from stepring.v1.profile_pb2_grpc import ProfilerStub
from stepring.v1.transfer_pb2_grpc import KvTransferStub

Request = TypeVar("Request")
Response = TypeVar("Response")
if TYPE_CHECKING:
    Method: TypeAlias = grpc.UnaryUnaryMultiCallable[Request, Response]


class UnaryCalls(ABC):
    """A method here awaits nothing but `_call`, so that `Client` can run it with no event loop."""

    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        self._executor = ExecutorStub(channel)
        self._admin = AdminStub(channel)
        self._transfer = KvTransferStub(channel)
        self._lora = LoraStub(channel)
        self._profiler = ProfilerStub(channel)
        self._health: Any = HealthStub(channel)

    @abstractmethod
    async def _call(
        self, method: "Method[Request, Response]", request: Request, timeout: float
    ) -> Response:
        """Raises StepringError."""

    async def info(self, timeout: float = CALL_TIMEOUT) -> pb.Info:
        return await self._call(self._executor.GetInfo, pb.GetInfoRequest(), timeout)

    async def tokenizer(self, timeout: float = CALL_TIMEOUT) -> pb.Tokenizer:
        return await self._call(self._executor.GetTokenizer, pb.GetTokenizerRequest(), timeout)

    async def compile_grammar(
        self, grammar: pb.Grammar, timeout: float = GRAMMAR_TIMEOUT
    ) -> pb.Grammar:
        """The form that a NewSequence takes. Raises for a grammar that is refused."""
        reply = await self._call(self._executor.CompileGrammar, grammar, timeout)
        if reply.HasField("error"):
            raise StepringError.from_proto(reply.error)
        return reply.grammar

    async def prepare_images(
        self,
        token_ids: Iterable[int],
        files: Iterable[bytes],
        dp_group: int = 0,
        timeout: float = IMAGES_TIMEOUT,
    ) -> pb.PrepareImagesResponse:
        """The prompt with its images' tokens, and where each lies. Raises if one is refused."""
        prompt = pb.ImagePrompt(token_ids=token_ids, files=files, dp_group=dp_group)
        reply = await self._call(self._executor.PrepareImages, prompt, timeout)
        if reply.HasField("error"):
            raise StepringError.from_proto(reply.error)
        return reply

    async def status(self, timeout: float = CALL_TIMEOUT) -> pb.Status:
        return await self._call(self._admin.GetStatus, pb.GetStatusRequest(), timeout)

    async def probe(self, timeout: float = STEP_TIMEOUT) -> None:
        """Raises unless every rank can run a forward pass."""
        await self._call(self._admin.Probe, pb.ProbeRequest(), timeout)

    async def recover(
        self, command: pb.RecoveryCommand.ValueType, timeout: float = RECOVER_TIMEOUT
    ) -> pb.RecoverResponse:
        return await self._call(self._admin.Recover, pb.RecoverRequest(command=command), timeout)

    async def update_weights(
        self,
        path: str | os.PathLike[str],
        drain_seconds: float = DRAIN_SECONDS,
        timeout: float = RECOVER_TIMEOUT,
    ) -> pb.UpdateWeightsResponse:
        """`path` is under the daemon's --weights-dir. `timeout` comes on top of the drain."""
        request = pb.UpdateWeightsRequest(path=os.fspath(path), drain_seconds=drain_seconds)
        return await self._call(self._admin.UpdateWeights, request, drain_seconds + timeout)

    async def set_role(self, role: pb.Role.ValueType, timeout: float = CALL_TIMEOUT) -> None:
        await self._call(self._transfer.SetRole, transfer_pb2.SetRoleRequest(role=role), timeout)

    async def link(self, peer: str, timeout: float = CALL_TIMEOUT) -> pb.LinkStatus:
        """Has this decode instance link to a prefill instance. It returns at once."""
        return await self._call(self._transfer.Link, transfer_pb2.LinkRequest(peer=peer), timeout)

    async def unlink(self, peer: str, timeout: float = CALL_TIMEOUT) -> None:
        await self._call(self._transfer.Unlink, transfer_pb2.UnlinkRequest(peer=peer), timeout)

    async def links(self, timeout: float = CALL_TIMEOUT) -> list[pb.LinkStatus]:
        reply = await self._call(self._transfer.ListLinks, transfer_pb2.ListLinksRequest(), timeout)
        return list(reply.links)

    async def pull(
        self,
        epoch: pb.Epoch,
        items: Iterable[transfer_pb2.PullItem],
        dp_group: int = 0,
        timeout: float = STEP_TIMEOUT,
    ) -> list[transfer_pb2.PullResult]:
        request = transfer_pb2.PullRequest(dp_group=dp_group, epoch=epoch, items=items)
        return list((await self._call(self._transfer.Pull, request, timeout)).results)

    async def release(self, handles: Iterable[str], timeout: float = CALL_TIMEOUT) -> None:
        request = transfer_pb2.ReleaseRequest(handles=handles)
        await self._call(self._transfer.Release, request, timeout)

    async def load_lora(
        self, name: str, path: str | os.PathLike[str], timeout: float = STEP_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`path` is absolute, and on the daemon's nodes. A refusal is in the result's outcome."""
        request = lora_pb2.LoadLoraRequest(name=name, path=os.fspath(path))
        return await self._call(self._lora.Load, request, timeout)

    async def unload_lora(
        self, name: str, force: bool = False, timeout: float = CALL_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`force` ends the sequences that use it."""
        request = lora_pb2.UnloadLoraRequest(name=name, force=force)
        return await self._call(self._lora.Unload, request, timeout)

    async def list_loras(self, timeout: float = CALL_TIMEOUT) -> lora_pb2.LoraList:
        return await self._call(self._lora.List, lora_pb2.ListLorasRequest(), timeout)

    async def start_profile(
        self, prefix: str = "", max_steps: int = 0, timeout: float = PROFILE_TIMEOUT
    ) -> None:
        request = StartProfileRequest(prefix=prefix, max_steps=max_steps)
        await self._call(self._profiler.StartProfile, request, timeout)

    async def stop_profile(self, timeout: float = PROFILE_TIMEOUT) -> StopProfileResponse:
        return await self._call(self._profiler.StopProfile, StopProfileRequest(), timeout)

    async def is_healthy(self, service: str = "readiness", timeout: float = CALL_TIMEOUT) -> bool:
        """`service` is "readiness", "any-group" or "liveness"."""
        reply = await self._call(self._health.Check, HealthCheckRequest(service=service), timeout)
        return bool(reply.status == HealthCheckResponse.SERVING)
