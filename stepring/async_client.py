"""The asyncio client. It has the blocking client's methods, and belongs to one event loop."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Self, cast

import grpc

from stepring.alarm import Timeout
from stepring.calls import Request, Response, UnaryCalls
from stepring.channel import DEFAULT_ADDRESS, async_channel
from stepring.errors import StepringError, is_linked, not_healthy, translate, translated
from stepring.stream_state import Message, StreamState
from stepring.timeouts import CALL_TIMEOUT, RETRY_SECONDS, STEP_TIMEOUT
from stepring.tls import Tls
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import transfer_pb2

if TYPE_CHECKING:
    from stepring.calls import Method
    from stepring.v1.executor_pb2_grpc import AdminAsyncStub, ExecutorAsyncStub
    from stepring.v1.transfer_pb2_grpc import KvTransferAsyncStub


class AsyncStepStream(StreamState):
    """A lease on a DP group. One task may send while another receives.

    Cancelling a send or a receive, or letting one time out, ends the stream and so the lease.
    """

    def __init__(self, client: "AsyncClient") -> None:
        super().__init__(client.address)
        self._client = client
        self._call = cast("ExecutorAsyncStub", client._executor).Run()
        self._sending, self._receiving = Timeout(), Timeout()

    @property
    def has_ended(self) -> bool:
        """`receive` then says why."""
        return self._call.done()

    def on_end(self, callback: Callable[[], None]) -> None:
        self._call.add_done_callback(lambda _: callback())

    async def send(self, message: Message, timeout: float = STEP_TIMEOUT) -> int:
        """Sends any request but an Open under the current epoch, and returns its id."""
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


class AsyncClient(UnaryCalls):
    """A connection to the daemon at `host:port` or `unix:PATH`. Failures raise StepringError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, tls: Tls | None = None) -> None:
        self.address = address
        self._loop = _running_loop()
        self._channel = async_channel(address, tls)
        super().__init__(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close(None)

    async def events(self) -> AsyncGenerator[pb.Event, None]:
        """The daemon's state now, and then every change. Keepalives end it if the daemon hangs."""
        with self._calling():
            call = cast("AdminAsyncStub", self._admin).WatchEvents(pb.WatchEventsRequest())
            try:
                async for event in call:
                    yield event
            finally:
                call.cancel()

    async def wait_linked(self, peer: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_linked(await self.links(), peer, last_look=time.monotonic() > deadline):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def lease_events(
        self, epoch: pb.Epoch, dp_group: int = 0
    ) -> AsyncGenerator[transfer_pb2.LeaseEvent, None]:
        """Each lease of the epoch as it ends. Raises ABORTED when the epoch does."""
        request = transfer_pb2.WatchLeasesRequest(dp_group=dp_group, epoch=epoch)
        with self._calling():
            call = cast("KvTransferAsyncStub", self._transfer).WatchLeases(request)
            try:
                async for event in call:
                    yield event
            finally:
                call.cancel()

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

    async def _call(
        self, method: "Method[Request, Response]", request: Request, timeout: float
    ) -> Response:
        with self._calling():
            return await cast(Awaitable[Response], method(request, timeout=timeout))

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
