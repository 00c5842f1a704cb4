"""The blocking client. Any thread may use it."""

import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from stepring.channel import DEFAULT_ADDRESS, blocking_channel
from stepring.errors import StepringError, is_linked, not_healthy, translated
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


class StepStream(StreamState):
    """A lease on a DP group. One thread may send while another receives."""

    def __init__(self, address: str, stub: ExecutorStub) -> None:
        super().__init__(address)
        # The ledger bounds both queues.
        self._outgoing: queue.SimpleQueue[pb.RunRequest | None] = queue.SimpleQueue()
        self._incoming: queue.SimpleQueue[pb.RunResponse | None] = queue.SimpleQueue()
        self._call = stub.Run(iter(self._outgoing.get, None))
        self._failure: grpc.RpcError | None = None
        # gRPC's own iterator cannot be read with a timeout.
        self._reader = threading.Thread(target=self._read, name="stepring-stream", daemon=True)
        self._reader.start()

    def send(self, message: Message) -> int:
        """Queues a Step, a Cleanup or an Export under the current epoch, and returns its id."""
        request = self._request(message)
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


class Client:
    """A connection to the daemon at `host:port` or `unix:PATH`. Failures raise StepringError."""

    def __init__(self, address: str = DEFAULT_ADDRESS, tls: Tls | None = None) -> None:
        self.address = address
        self._channel = blocking_channel(address, tls)
        self._executor = ExecutorStub(self._channel)
        self._admin = AdminStub(self._channel)
        self._transfer = KvTransferStub(self._channel)
        self._lora = lora_pb2_grpc.LoraStub(self._channel)
        self._profiler = ProfilerStub(self._channel)
        self._health: Any = HealthStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def info(self, timeout: float = CALL_TIMEOUT) -> pb.Info:
        with translated(self.address):
            return self._executor.GetInfo(pb.GetInfoRequest(), timeout=timeout)

    def tokenizer(self, timeout: float = CALL_TIMEOUT) -> pb.Tokenizer:
        with translated(self.address):
            return self._executor.GetTokenizer(pb.GetTokenizerRequest(), timeout=timeout)

    def status(self, timeout: float = CALL_TIMEOUT) -> pb.Status:
        with translated(self.address):
            return self._admin.GetStatus(pb.GetStatusRequest(), timeout=timeout)

    def events(self, timeout: float | None = None) -> Iterator[pb.Event]:
        """The daemon's state now, and then every change. Keepalives end it if the daemon hangs."""
        with translated(self.address):
            call = self._admin.WatchEvents(pb.WatchEventsRequest(), timeout=timeout)
            try:
                yield from call
            finally:
                call.cancel()

    def probe(self, timeout: float = STEP_TIMEOUT) -> None:
        """Raises unless every rank can run a forward pass."""
        with translated(self.address):
            self._admin.Probe(pb.ProbeRequest(), timeout=timeout)

    def recover(
        self, command: pb.RecoveryCommand.ValueType, timeout: float = RECOVER_TIMEOUT
    ) -> pb.RecoverResponse:
        with translated(self.address):
            return self._admin.Recover(pb.RecoverRequest(command=command), timeout=timeout)

    def set_role(self, role: pb.Role.ValueType, timeout: float = CALL_TIMEOUT) -> None:
        with translated(self.address):
            self._transfer.SetRole(transfer_pb2.SetRoleRequest(role=role), timeout=timeout)

    def link(self, peer: str, timeout: float = CALL_TIMEOUT) -> pb.LinkStatus:
        """Has this decode instance link to a prefill instance. It returns at once."""
        with translated(self.address):
            return self._transfer.Link(transfer_pb2.LinkRequest(peer=peer), timeout=timeout)

    def unlink(self, peer: str, timeout: float = CALL_TIMEOUT) -> None:
        with translated(self.address):
            self._transfer.Unlink(transfer_pb2.UnlinkRequest(peer=peer), timeout=timeout)

    def links(self, timeout: float = CALL_TIMEOUT) -> list[pb.LinkStatus]:
        with translated(self.address):
            reply = self._transfer.ListLinks(transfer_pb2.ListLinksRequest(), timeout=timeout)
        return list(reply.links)

    def wait_linked(self, peer: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not is_linked(self.links(), peer, last_look=time.monotonic() > deadline):
            time.sleep(RETRY_SECONDS)

    def pull(
        self,
        epoch: pb.Epoch,
        items: Iterable[transfer_pb2.PullItem],
        dp_group: int = 0,
        timeout: float = STEP_TIMEOUT,
    ) -> list[transfer_pb2.PullResult]:
        request = transfer_pb2.PullRequest(dp_group=dp_group, epoch=epoch, items=items)
        with translated(self.address):
            return list(self._transfer.Pull(request, timeout=timeout).results)

    def release(self, handles: Iterable[str], timeout: float = CALL_TIMEOUT) -> None:
        with translated(self.address):
            self._transfer.Release(transfer_pb2.ReleaseRequest(handles=handles), timeout=timeout)

    def lease_events(
        self, epoch: pb.Epoch, dp_group: int = 0, timeout: float | None = None
    ) -> Iterator[transfer_pb2.LeaseEvent]:
        """Each lease of the epoch as it ends. Raises ABORTED when the epoch does."""
        request = transfer_pb2.WatchLeasesRequest(dp_group=dp_group, epoch=epoch)
        with translated(self.address):
            call = self._transfer.WatchLeases(request, timeout=timeout)
            try:
                yield from call
            finally:
                call.cancel()

    def load_lora(
        self, name: str, path: str | os.PathLike[str], timeout: float = STEP_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`path` is absolute, and on the daemon's nodes. A refusal is in the result's outcome."""
        request = lora_pb2.LoadLoraRequest(name=name, path=os.fspath(path))
        with translated(self.address):
            return self._lora.Load(request, timeout=timeout)

    def unload_lora(
        self, name: str, force: bool = False, timeout: float = CALL_TIMEOUT
    ) -> lora_pb2.LoraResult:
        """`force` ends the sequences that use it."""
        request = lora_pb2.UnloadLoraRequest(name=name, force=force)
        with translated(self.address):
            return self._lora.Unload(request, timeout=timeout)

    def list_loras(self, timeout: float = CALL_TIMEOUT) -> lora_pb2.LoraList:
        with translated(self.address):
            return self._lora.List(lora_pb2.ListLorasRequest(), timeout=timeout)

    def start_profile(
        self, prefix: str = "", max_steps: int = 0, timeout: float = PROFILE_TIMEOUT
    ) -> None:
        with translated(self.address):
            request = StartProfileRequest(prefix=prefix, max_steps=max_steps)
            self._profiler.StartProfile(request, timeout=timeout)

    def stop_profile(self, timeout: float = PROFILE_TIMEOUT) -> StopProfileResponse:
        with translated(self.address):
            return self._profiler.StopProfile(StopProfileRequest(), timeout=timeout)

    def is_healthy(self, service: str = "readiness", timeout: float = CALL_TIMEOUT) -> bool:
        """`service` is "readiness" or "liveness"."""
        with translated(self.address):
            response = self._health.Check(HealthCheckRequest(service=service), timeout=timeout)
        return bool(response.status == HealthCheckResponse.SERVING)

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
        stream = StepStream(self.address, self._executor)
        try:
            stream.run(pb.Open(scheduler=scheduler, dp_group=dp_group), CALL_TIMEOUT)
            yield stream
        finally:
            stream._close()
