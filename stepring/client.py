"""The blocking client. Any thread may use it."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, cast

import grpc

from stepring.calls import Request, Response, UnaryCalls
from stepring.channel import DEFAULT_ADDRESS, blocking_channel
from stepring.errors import StepringError, is_linked, not_healthy, translated
from stepring.stream_state import Message, StreamState
from stepring.timeouts import CALL_TIMEOUT, RETRY_SECONDS, STEP_TIMEOUT
from stepring.tls import Tls
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import transfer_pb2
from stepring.v1.executor_pb2_grpc import ExecutorStub

if TYPE_CHECKING:
    from stepring.calls import Method

Arguments = ParamSpec("Arguments")


class StepStream(StreamState):
    """A lease on a DP group. One thread may send while another receives."""

    def __init__(self, address: str, stub: ExecutorStub) -> None:
        super().__init__(address)
        # MAX_UNANSWERED bounds both queues.
        self._outgoing: queue.SimpleQueue[pb.RunRequest | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[pb.RunResponse | None] = queue.SimpleQueue()
        self._call = stub.Run(iter(self._outgoing.get, None))
        self._failure: grpc.RpcError | None = None
        # gRPC's own iterator cannot be read with a timeout.
        self._reader = threading.Thread(target=self._read, name="stepring-stream", daemon=True)
        self._reader.start()

    def send(self, message: Message, epoch: pb.Epoch | None = None) -> int:
        """Queues a request under `epoch`, or else the current one, and returns its id."""
        request = self._request(message, epoch)
        self._outgoing.put(request)
        return request.id

    def receive(self, timeout: float = STEP_TIMEOUT) -> pb.RunResponse:
        """The response to the oldest unanswered request, which may hold an error."""
        with translated(self._address):
            try:
                response = self._incoming.get(timeout=timeout)
            except queue.Empty:
                raise TimeoutError from None
            if response is None:
                self._incoming.put(None)
                if self._failure:
                    raise self._failure
        return self._accept(response)

    def run(self, message: Message, timeout: float = STEP_TIMEOUT) -> pb.StepResult:
        """Sends one request and waits for it, raising if it failed as a whole."""
        self._require_idle()
        self.send(message)
        return self._result(self.receive(timeout))

    def _read(self) -> None:
        try:
            for response in self._call:
                self._incoming.put(response)
        except grpc.RpcError as error:
            self._failure = error
        self._incoming.put(None)

    def _close(self) -> None:
        self._outgoing.put(None)
        # A clean end tells us that the lease is free again.
        if not self.in_flight:
            self._reader.join(CALL_TIMEOUT)
        self._call.cancel()
        self._reader.join(CALL_TIMEOUT)


class _BlockingCalls(UnaryCalls):
    def __init__(self, channel: grpc.Channel, address: str) -> None:
        super().__init__(channel)
        self._address = address

    async def _call(
        self, method: "Method[Request, Response]", request: Request, timeout: float
    ) -> Response:
        with translated(self._address):
            return method(request, timeout=timeout)


def _blocking(
    call: Callable[Concatenate[UnaryCalls, Arguments], Coroutine[Any, Any, Response]],
) -> Callable[Concatenate["Client", Arguments], Response]:
    """On a blocking channel the coroutine never suspends, so one `send` runs it to its end."""

    @functools.wraps(call)
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Response:
        try:
            call(self._calls, *args, **kwargs).send(None)
        except StopIteration as finished:
            return cast(Response, finished.value)
        raise AssertionError(f"{call.__name__} awaited something other than its call")

    return method


class Client:
    """A connection to the daemon at `host:port` or `unix:PATH`. Failures raise StepringError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, tls: Tls | None = None) -> None:
        self.address = address
        self._channel = blocking_channel(address, tls)
        self._calls = _BlockingCalls(self._channel, address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    info = _blocking(UnaryCalls.info)
    tokenizer = _blocking(UnaryCalls.tokenizer)
    compile_grammar = _blocking(UnaryCalls.compile_grammar)
    prepare_images = _blocking(UnaryCalls.prepare_images)
    status = _blocking(UnaryCalls.status)
    probe = _blocking(UnaryCalls.probe)
    recover = _blocking(UnaryCalls.recover)
    update_weights = _blocking(UnaryCalls.update_weights)
    set_role = _blocking(UnaryCalls.set_role)
    link = _blocking(UnaryCalls.link)
    unlink = _blocking(UnaryCalls.unlink)
    links = _blocking(UnaryCalls.links)
    pull = _blocking(UnaryCalls.pull)
    release = _blocking(UnaryCalls.release)
    load_lora = _blocking(UnaryCalls.load_lora)
    unload_lora = _blocking(UnaryCalls.unload_lora)
    list_loras = _blocking(UnaryCalls.list_loras)
    start_profile = _blocking(UnaryCalls.start_profile)
    stop_profile = _blocking(UnaryCalls.stop_profile)
    is_healthy = _blocking(UnaryCalls.is_healthy)

    def events(self, timeout: float | None = None) -> Iterator[pb.Event]:
        """The daemon's state now, and then every change. Keepalives end it if the daemon hangs."""
        with translated(self.address):
            call = self._calls._admin.WatchEvents(pb.WatchEventsRequest(), timeout=timeout)
            try:
                yield from call
            finally:
                call.cancel()

    def wait_linked(self, peer: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_linked(self.links(), peer, last_look=time.monotonic() > deadline):
            time.sleep(RETRY_SECONDS)

    def lease_events(
        self, epoch: pb.Epoch, dp_group: int = 0, timeout: float | None = None
    ) -> Iterator[transfer_pb2.LeaseEvent]:
        """Each lease of the epoch as it ends. Raises ABORTED when the epoch does."""
        request = transfer_pb2.WatchLeasesRequest(dp_group=dp_group, epoch=epoch)
        with translated(self.address):
            call = self._calls._transfer.WatchLeases(request, timeout=timeout)
            try:
                yield from call
            finally:
                call.cancel()

    def wait_healthy(self, timeout: float, service: str = "readiness") -> None:
        """Waits for a daemon that is loading, recovering, or not even listening yet."""
        deadline = time.monotonic() + timeout
        while (remaining := deadline - time.monotonic()) > 0:
            with suppress(StepringError):
                if self.is_healthy(service, remaining):
                    return
            time.sleep(RETRY_SECONDS)
        raise not_healthy(self.address, timeout)

    @contextmanager
    def open(self, scheduler: str = "stepring.Client", dp_group: int = 0) -> Iterator[StepStream]:
        """Takes the lease on a DP group for the length of the block."""
        stream = StepStream(self.address, self._calls._executor)
        try:
            stream.run(pb.Open(scheduler=scheduler, dp_group=dp_group), CALL_TIMEOUT)
            yield stream
        finally:
            stream._close()
