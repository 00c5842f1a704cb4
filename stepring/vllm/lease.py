"""Holds a DP group's step stream for vLLM, and gives its answers as futures.

A fault interrupts the lease: what is unanswered then gets no results, and nothing more is sent. A
thread reclaims the KV or opens another stream, and the engine goes on once it has taken that news.
"""

import logging
import multiprocessing
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import grpc

from stepring.client import Client
from stepring.errors import StepringError
from stepring.stream_state import MAX_UNANSWERED, Message
from stepring.timeouts import CALL_TIMEOUT, RETRY_SECONDS, STEP_TIMEOUT
from stepring.v1 import executor_pb2 as pb

logger = logging.getLogger("vllm.stepring")

POLL_SECONDS = 0.2
RECLAIM_SECONDS = 0.02
REMINDER_SECONDS = 10.0
Code = grpc.StatusCode
HOPELESS = (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.UNIMPLEMENTED)

T = TypeVar("T")


class LeaseOver(StepringError):
    """No wait would help."""


class Comeback(NamedTuple):
    """The daemon takes steps again, and has no sequences."""

    info: pb.Info
    kept: Sequence[int]  # the written tokens of each block; empty if no KV was kept
    is_new_stream: bool


@dataclass
class _Pending:
    expected: int
    finish: Callable[[list[pb.StepResult]], Any]
    future: Future[Any] = field(default_factory=Future)
    results: list[pb.StepResult] = field(default_factory=list)


class _Outage:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.start = self._remind_at = time.monotonic()
        self._said: grpc.StatusCode | None = None

    def endure(self, cause: StepringError) -> None:
        """Raises once the time is up."""
        now = time.monotonic()
        if (left := self.start + self._seconds - now) <= 0:
            message = f"gave up on the stepring daemon after {self._seconds:g} s: {cause}"
            raise LeaseOver(cause.code, message) from None
        if cause.code != self._said or now >= self._remind_at:
            logger.info("Waiting up to %.0f s for the stepring daemon: %s", left, cause)
            self._said, self._remind_at = cause.code, now + REMINDER_SECONDS


class Lease:
    def __init__(
        self, client: Client, dp_group: int, wait: float, vet: Callable[[pb.Info], None]
    ) -> None:
        """Takes over `client`. Waits up to `wait` seconds for the group, now and at each outage.

        `vet` sees the daemon behind each stream, and ends the lease by raising a ValueError.
        """
        self._client, self._dp_group, self._wait, self._vet = client, dp_group, wait, vet
        self._changed = threading.Condition()
        self._pending: deque[_Pending] = deque()
        self._failure: Exception | None = None
        self._on_failure: Callable[[], None] | None = None
        self._comeback: Comeback | None = None
        self._closing = self._is_drained = False
        self._outage: _Outage | None = _Outage(wait)
        with ExitStack() as resources:
            resources.enter_context(client)
            self._of_stream = resources.enter_context(ExitStack())
            self._open()
            self._resources = resources.pop_all()
        self._outage = None
        self.is_usable = True
        self._receiver = threading.Thread(target=self._run, name="stepring-lease", daemon=True)
        self._receiver.start()

    def submit(
        self, messages: Sequence[Message], finish: Callable[[list[pb.StepResult]], T]
    ) -> Future[T]:
        """The future gets what `finish` makes of the results, which an interruption cuts short."""
        pending = _Pending(len(messages), finish)
        with self._changed:
            self.check()
            if not (messages and self.is_usable):
                pending.future.set_result(finish([]))
                return pending.future
            self._pending.append(pending)
            for message in messages:
                # The receiver's deadline bounds this wait.
                while self._stream.in_flight >= self._window and not pending.future.done():
                    self._changed.wait()
                if pending.future.done():
                    break
                # Not the stream's own epoch: a step under a new one would forfeit the KV.
                self._stream.send(message, self._epoch)
        return pending.future

    def poke(self) -> None:
        """An idle stream hears of a fault only by a request."""
        self.submit([pb.Cleanup()], list)

    def take_comeback(self, timeout: float) -> Comeback | None:
        """With one, the lease is usable again."""
        with self._changed:
            self._changed.wait_for(lambda: self._comeback or self._failure, timeout)
            self.check()
            comeback, self._comeback = self._comeback, None
            self.is_usable = comeback is not None
            return comeback

    def let_go(self) -> None:
        """Ends a stream that is draining, and waits for the next."""
        self._is_drained = True
        self._interrupt()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def on_failure(self, callback: Callable[[], None]) -> None:
        """Also ties the lease to the parent process, for which vLLM's engine does not watch."""
        with self._changed:
            self._on_failure = callback
            if self._failure:
                callback()

    def close(self) -> None:
        self._closing = True
        self._receiver.join(3 * CALL_TIMEOUT)

    def _run(self) -> None:
        with self._resources:
            try:
                while True:
                    self._use_stream()
                    self._open()
                    self._come_back(kept=(), is_new_stream=True)
            except Exception as error:
                self._fail(error)
                if not self._closing:
                    logger.error("Stopping, as the stepring daemon cannot be used: %s", error)
                    if self._on_failure:
                        self._on_failure()

    def _open(self) -> None:
        name = f"vLLM (pid {os.getpid()} on {socket.gethostname()})"
        while True:
            self._of_stream.close()
            self._check_wanted()
            try:
                stream = self._of_stream.enter_context(self._client.open(name, self._dp_group))
                info = self._client.info()
                self._vet(info)
                break
            except StepringError as error:
                if error.code in HOPELESS:
                    raise
                self._endure(error)
            time.sleep(RETRY_SECONDS)
        self._stream, self.info = stream, info
        self._epoch = pb.Epoch(boot_id=stream.epoch.boot_id, number=stream.epoch.number)
        self._window = min(info.limits.max_steps_in_flight, MAX_UNANSWERED)
        self.is_draining = self._is_drained = False

    def _use_stream(self) -> None:
        """Until it ends."""
        try:
            while True:
                response = self._receive()
                if response.HasField("error"):
                    self._reclaim(response)
                else:
                    self._accept(response.result)
        except LeaseOver:
            raise
        except StepringError as error:
            self._interrupt()
            self._endure(error)

    def _receive(self) -> pb.RunResponse:
        """Listens while idle too, so that vLLM does not outlive a dead daemon for good."""
        idle_at = time.monotonic()
        while True:
            self._check_wanted()
            if self._is_drained:
                raise StepringError(Code.UNAVAILABLE, f"{self._client.address}: it is draining")
            try:
                response = self._stream.receive(POLL_SECONDS)
            except StepringError as error:
                if not self._stream.in_flight:
                    idle_at = time.monotonic()
                overdue = time.monotonic() > idle_at + STEP_TIMEOUT
                if error.code != Code.DEADLINE_EXCEEDED or overdue:
                    raise
                if self._outage:
                    self._outage.endure(error)
            else:
                self.is_draining = response.state == pb.STATE_DRAINING
                return response

    def _accept(self, result: pb.StepResult) -> None:
        with self._changed:
            if self._pending:
                pending = self._pending[0]
                pending.results.append(result)
                if len(pending.results) == pending.expected:
                    pending.future.set_result(pending.finish(pending.results))
                    self._pending.popleft()
            self._changed.notify()

    def _reclaim(self, response: pb.RunResponse) -> None:
        """Waits on the same stream until the group is ready, after this response's fault."""
        if not _is_fault(response, self._epoch):
            error = self._cause(response)
            raise LeaseOver(error.code, str(error), error.field)
        self._interrupt()
        while self._stream.in_flight:
            self._receive()
        while _is_fault(response, self._epoch):
            if self.is_draining and not response.weights_update:
                raise self._cause(response)  # it would recover only to exit
            self._endure(self._cause(response))
            time.sleep(RECLAIM_SECONDS)
            self._epoch.CopyFrom(response.epoch)
            self._stream.send(pb.Reclaim(), self._epoch)
            response = self._receive()
        if why_not := response.kept.why_not or response.error.message:
            logger.warning("The stepring daemon has kept no KV: %s", why_not)
        self._come_back(response.kept.device_tokens, is_new_stream=False)

    def _interrupt(self) -> None:
        with self._changed:
            self.is_usable, self._comeback = False, None
            while self._pending:
                pending = self._pending[0]
                pending.future.set_result(pending.finish(pending.results))
                self._pending.popleft()
            self._changed.notify()

    def _endure(self, cause: StepringError) -> None:
        self._outage = self._outage or _Outage(self._wait)
        self._outage.endure(cause)

    def _come_back(self, kept: Sequence[int], is_new_stream: bool) -> None:
        if self._outage:
            seconds = time.monotonic() - self._outage.start
            logger.info("The stepring daemon is back after %.1f s.", seconds)
        with self._changed:
            self._outage, self._comeback = None, Comeback(self.info, kept, is_new_stream)
            self._changed.notify()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = error
            while self._pending:
                self._pending.popleft().future.set_exception(error)
            self._changed.notify()

    def _check_wanted(self) -> None:
        if self._closing:
            raise LeaseOver(Code.CANCELLED, f"{self._client.address}: the lease is closed")
        parent = multiprocessing.parent_process()
        if self._on_failure and parent and not parent.is_alive():
            raise LeaseOver(Code.CANCELLED, f"vLLM's server (pid {parent.pid}) is gone")

    def _cause(self, response: pb.RunResponse) -> StepringError:
        cause = StepringError.from_proto(response.error)
        return StepringError(cause.code, f"{self._client.address}: {cause}", cause.field)


def _is_fault(response: pb.RunResponse, sent_in: pb.Epoch) -> bool:
    """And not a request that was wrong."""
    return response.HasField("error") and (
        response.epoch != sent_in or response.error.code in (pb.CODE_UNAVAILABLE, pb.CODE_ABORTED)
    )
