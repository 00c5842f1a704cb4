"""The asyncio client. It has the blocking client's methods, and belongs to one event loop."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, cast

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from stepring.alarm import Timeout
from stepring.channel import DEFAULT_ADDRESS, async_channel
from stepring.errors import StepringError, is_linked, not_healthy, translate, translated
from stepring.stream_state import (
    CALL_TIMEOUT,
    PROFILE_TIMEOUT,
    RECOVER_TIMEOUT,
    RETRY_SECONDS,
    STEP_TIMEOUT,
    Message,
    StreamState,
)
from stepring.tls import Tls
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import lora_pb2, lora_pb2_grpc, transfer_pb2
from stepring.v1.executor_pb2_grpc import AdminStub, ExecutorStub
from stepring.v1.profile_pb2 import StartProfileRequest, StopProfileRequest, StopProfileResponse
from stepring.v1.profile_pb2_grpc import ProfilerStub
from stepring.v1.transfer_pb2_grpc import KvTransferStub

if TYPE_CHECKING:
    from stepring.v1.executor_pb2_grpc import AdminAsyncStub, ExecutorAsyncStub
    from stepring.v1.profile_pb2_grpc import ProfilerAsyncStub
    from stepring.v1.transfer_pb2_grpc import KvTransferAsyncStub


class AsyncStepStream(StreamState):
    """A lease on a DP group. One task may send while another receives.

    Cancelling a send or a receive, or letting one time out, ends the stream and so the lease.
    """

    def __init__(self, client: "AsyncClient") -> None:
        super().__init__(client.address)
        self._client = client
        self._call = client._executor.Run()
        self._sending, self._receiving = Timeout(), Timeout()

    async def send(self, message: Message, timeout: float = STEP_TIMEOUT) -> int:
        """Sends a Step, a Cleanup or an Export under the current epoch, and returns its id."""
        self._client._require_own_loop()
        request = self._request(message)
        try:
            with self._sending.after(timeout):
                await self._call.write(request)
        except (asyncio.InvalidStateError, grpc.RpcError):
            pass  # it has ended, and `receive` says why, after any responses that came before
        except TimeoutError as error:
            raise translate(error, self._address) from None
        return request.id

    async def receive(self, timeout: float = STEP_TIMEOUT) -> pb.RunResponse:
        """The response to the oldest unanswered request, which may hold an error."""
        self._client._require_own_loop()
        if self._call.cancelled():
            return self._accept(None)
        try:
            with self._receiving.after(timeout):
                return self._accept(await self._call.read())
        except (grpc.RpcError, TimeoutError) as error:
            raise translate(error, self._address) from None

    async def run(self, message: Message, timeout: float = STEP_TIMEOUT) -> pb.StepResult:
        """Sends one request and waits for it, raising if it failed as a whole."""
        self._require_idle()
        await self.send(message, timeout)
        return self._result(await self.receive(timeout))

    async def _close(self) -> None:
        self._sending.close()
        self._receiving.close()
        try:
            # A clean end tells us that the lease is free again.
            if not self.in_flight:
                with suppress(TimeoutError, grpc.RpcError):
                    async with asyncio.timeout(CALL_TIMEOUT):
                        await self._call.done_writing()
                        await self._call.code()
        finally:
            self._call.cancel()


class AsyncClient:
    """A connection to the daemon at `host:port` or `unix:PATH`. Failures raise StepringError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, tls: Tls | None = None) -> None:
        self.address = address
        self._loop = _running_loop()
        self._channel = async_channel(address, tls)
        self._executor = cast("ExecutorAsyncStub", ExecutorStub(self._channel))
        self._admin = cast("AdminAsyncStub", AdminStub(self._channel))
        self._transfer = cast("KvTransferAsyncStub", KvTransferStub(self._channel))
        self._lora = cast("lora_pb2_grpc.LoraAsyncStub", lora_pb2_grpc.LoraStub(self._channel))
        self._profiler = cast("ProfilerAsyncStub", ProfilerStub(self._channel))
        self._health: Any = HealthStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    async def info(self, timeout: float = CALL_TIMEOUT) -> pb.Info:
        with self._calling():
            return await self._executor.GetInfo(pb.GetInfoRequest(), timeout=timeout)

    async def tokenizer(self, timeout: float = CALL_TIMEOUT) -> pb.Tokenizer:
        with self._calling():
            return await self._executor.GetTokenizer(pb.GetTokenizerRequest(), timeout=timeout)

    async def status(self, timeout: float = CALL_TIMEOUT) -> pb.Status:
        with self._calling():
            return await self._admin.GetStatus(pb.GetStatusRequest(), timeout=timeout)

    async def events(self) -> AsyncGenerator[pb.Event, None]:
        """The daemon's state now, and then every change. Keepalives end it if the daemon hangs."""
        with self._calling():
            call = self._admin.WatchEvents(pb.WatchEventsRequest())
            try:
                async for event in call:
                    yield event
            finally:
                call.cancel()

    async def probe(self, timeout: float = STEP_TIMEOUT) -> None:
        with self._calling():
            await self._admin.Probe(pb.ProbeRequest(), timeout=timeout)

    async def recover(
        self, command: pb.RecoveryCommand.ValueType, timeout: float = RECOVER_TIMEOUT
    ) -> pb.RecoverResponse:
        with self._calling():
            return await self._admin.Recover(pb.RecoverRequest(command=command), timeout=timeout)

    async def set_role(self, role: pb.Role.ValueType, timeout: float = CALL_TIMEOUT) -> None:
        with self._calling():
            await self._transfer.SetRole(transfer_pb2.SetRoleRequest(role=role), timeout=timeout)

    async def link(self, peer: str, timeout: float = CALL_TIMEOUT) -> pb.LinkStatus:
        with self._calling():
            return await self._transfer.Link(transfer_pb2.LinkRequest(peer=peer), timeout=timeout)

    async def unlink(self, peer: str, timeout: float = CALL_TIMEOUT) -> None:
        with self._calling():
            await self._transfer.Unlink(transfer_pb2.UnlinkRequest(peer=peer), timeout=timeout)

    async def links(self, timeout: float = CALL_TIMEOUT) -> list[pb.LinkStatus]:
        with self._calling():
            reply = await self._transfer.ListLinks(transfer_pb2.ListLinksRequest(), timeout=timeout)
        return list(reply.links)

    async def wait_linked(self, peer: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_linked(await self.links(), peer, last_look=time.monotonic() > deadline):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def pull(
        self,
        epoch: pb.Epoch,
        items: Iterable[transfer_pb2.PullItem],
        dp_group: int = 0,
        timeout: float = STEP_TIMEOUT,
    ) -> list[transfer_pb2.PullResult]:
        request = transfer_pb2.PullRequest(dp_group=dp_group, epoch=epoch, items=items)
        with self._calling():
            return list((await self._transfer.Pull(request, timeout=timeout)).results)

    async def release(self, handles: Iterable[str], timeout: float = CALL_TIMEOUT) -> None:
        with self._calling():
            await self._transfer.Release(
                transfer_pb2.ReleaseRequest(handles=handles), timeout=timeout
            )

    async def lease_events(
        self, epoch: pb.Epoch, dp_group: int = 0
    ) -> AsyncGenerator[transfer_pb2.LeaseEvent, None]:
        """Each lease of the epoch as it ends. Raises ABORTED when the epoch does."""
        request = transfer_pb2.WatchLeasesRequest(dp_group=dp_group, epoch=epoch)
        with self._calling():
            call = self._transfer.WatchLeases(request)
            try:
                async for event in call:
                    yield event
            finally:
                call.cancel()

    async def load_lora(
        self, name: str, path: str | os.PathLike[str], timeout: float = STEP_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`path` is absolute, and on the daemon's nodes. A refusal is in the result's outcome."""
        request = lora_pb2.LoadLoraRequest(name=name, path=os.fspath(path))
        with self._calling():
            return await self._lora.Load(request, timeout=timeout)

    async def unload_lora(
        self, name: str, force: bool = False, timeout: float = CALL_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`force` ends the sequences that use it."""
        request = lora_pb2.UnloadLoraRequest(name=name, force=force)
        with self._calling():
            return await self._lora.Unload(request, timeout=timeout)

    async def list_loras(self, timeout: float = CALL_TIMEOUT) -> lora_pb2.LoraList:
        with self._calling():
            return await self._lora.List(lora_pb2.ListLorasRequest(), timeout=timeout)

    async def start_profile(
        self, prefix: str = "", max_steps: int = 0, timeout: float = PROFILE_TIMEOUT
    ) -> None:
        with self._calling():
            request = StartProfileRequest(prefix=prefix, max_steps=max_steps)
            await self._profiler.StartProfile(request, timeout=timeout)

    async def stop_profile(self, timeout: float = PROFILE_TIMEOUT) -> StopProfileResponse:
        with self._calling():
            return await self._profiler.StopProfile(StopProfileRequest(), timeout=timeout)

    async def is_healthy(self, service: str = "readiness", timeout: float = CALL_TIMEOUT) -> bool:
        with self._calling():
            reply = await self._health.Check(HealthCheckRequest(service=service), timeout=timeout)
        return bool(reply.status == HealthCheckResponse.SERVING)

    async def wait_healthy(self, timeout: float, service: str = "readiness") -> None:
        with self._calling(), suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while True:
                    with suppress(StepringError):
                        if await self.is_healthy(service):
                            return
                    await asyncio.sleep(RETRY_SECONDS)
        raise not_healthy(self.address, timeout)

    @asynccontextmanager
    async def open(
        self, scheduler: str = "stepring.AsyncClient", dp_group: int = 0
    ) -> AsyncIterator[AsyncStepStream]:
        with self._calling():
            stream = AsyncStepStream(self)
        try:
            await stream.run(pb.Open(scheduler=scheduler, dp_group=dp_group), CALL_TIMEOUT)
            yield stream
        finally:
            await stream._close()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._require_own_loop()
        with translated(self.address):
            yield

    def _require_own_loop(self) -> None:
        if _running_loop() is not self._loop:
            raise StepringError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "an AsyncClient works only on the event loop that made it; make one for each "
                "loop, or use Client, which any thread may share",
            )


def _running_loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        message = "make an AsyncClient inside the event loop that will use it, or use Client"
        raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message) from None
