"""Holds a DP group's step stream for vLLM, and gives its answers as futures.

vLLM's scheduler cannot take back a step, so the first fault of any kind ends the lease for good. A
sequence that is refused is left to failures.py.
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
from typing import Any, TypeVar

import grpc

from stepring.client import Client, StepStream
from stepring.errors import StepringError
from stepring.stream_state import MAX_UNANSWERED, Message
from stepring.timeouts import CALL_TIMEOUT, STEP_TIMEOUT
from stepring.v1 import executor_pb2 as pb

logger = logging.getLogger("vllm.stepring")

POLL_SECONDS = 0.2
IDLE_CHECK_SECONDS = 1.0
REMINDER_SECONDS = 10.0
Code = grpc.StatusCode
RETRYABLE = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.ALREADY_EXISTS)

T = TypeVar("T")


@dataclass
class _Pending:
    expected: int
    finish: Callable[[list[pb.StepResult]], Any]
    future: Future[Any] = field(default_factory=Future)
    results: list[pb.StepResult] = field(default_factory=list)


class Lease:
    def __init__(self, client: Client, dp_group: int, wait: float) -> None:
        """Takes over `client`. Waits up to `wait` seconds for the daemon and for the group."""
        self._address = client.address
        self._client, self._dp_group = client, dp_group
        with ExitStack() as resources:
            resources.enter_context(client)
            self._stream = _open(client, dp_group, wait, resources)
            self.info = client.info()
            self._resources = resources.pop_all()
        self._epoch = pb.Epoch()
        self._epoch.CopyFrom(self._stream.epoch)
        self._window = min(self.info.limits.max_steps_in_flight, MAX_UNANSWERED)
        self._changed = threading.Condition()
        self._pending: deque[_Pending] = deque()
        self._failure: Exception | None = None
        self._on_failure: Callable[[], None] | None = None
        self._closing = False
        self._receiver = threading.Thread(target=self._run, name="stepring-lease", daemon=True)
        self._receiver.start()

    def submit(
        self, messages: Sequence[Message], finish: Callable[[list[pb.StepResult]], T]
    ) -> Future[T]:
        """Sends the messages. The future gets what `finish` makes of their results."""
        pending = _Pending(len(messages), finish)
        with self._changed:
            self.check()
            if not messages:
                pending.future.set_result(finish([]))
                return pending.future
            self._pending.append(pending)
            for message in messages:
                # The receiver's deadline bounds this wait.
                while self._stream.in_flight >= self._window and not self._failure:
                    self._changed.wait()
                self.check()
                self._stream.send(message)
        return pending.future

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
                while response := self._receive():
                    self._accept(response)
            except Exception as error:
                logger.error("Stopping, as the stepring daemon cannot be used: %s", error)
                self._fail(error)
                if self._on_failure:
                    self._on_failure()
            else:
                self._fail(StepringError(Code.CANCELLED, f"{self._address}: the lease is closed"))

    def _receive(self) -> pb.RunResponse | None:
        """Listens while idle too, so that vLLM does not look healthy on a dead daemon."""
        parent = multiprocessing.parent_process()
        idle_at = checked_at = time.monotonic()
        while not self._closing:
            if self._on_failure and parent and not parent.is_alive():
                raise StepringError(Code.CANCELLED, f"vLLM's server (pid {parent.pid}) is gone")
            try:
                return self._stream.receive(POLL_SECONDS)
            except StepringError as error:
                if not self._pending:
                    idle_at = time.monotonic()
                overdue = time.monotonic() > idle_at + STEP_TIMEOUT
                if error.code != Code.DEADLINE_EXCEEDED or overdue:
                    raise
            if not self._pending and time.monotonic() > checked_at + IDLE_CHECK_SECONDS:
                self._check_epoch()
                checked_at = time.monotonic()
        return None

    def _check_epoch(self) -> None:
        """An idle stream is silent about a lost KV cache, which vLLM's prefix cache relies on."""
        status = self._client.status()
        if status.groups[self._dp_group].epoch != self._epoch:
            why = status.incidents[-1].cause if status.incidents else status.detail
            raise StepringError(Code.ABORTED, f"{self._address}: the KV cache was lost: {why}")

    def _accept(self, response: pb.RunResponse) -> None:
        if response.HasField("error"):
            cause = StepringError.from_proto(response.error)
            raise StepringError(cause.code, f"{self._address}: {cause}", cause.field)
        if response.epoch != self._epoch:
            raise StepringError(Code.ABORTED, f"{self._address}: sequences or their KV were lost")
        pending = self._pending[0]
        pending.results.append(response.result)
        if len(pending.results) == pending.expected:
            output = pending.finish(pending.results)
            self._pending.popleft().future.set_result(output)
        with self._changed:
            self._changed.notify()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = error
            while self._pending:
                self._pending.popleft().future.set_exception(error)
            self._changed.notify()


def _open(client: Client, dp_group: int, wait: float, resources: ExitStack) -> StepStream:
    name = f"vLLM (pid {os.getpid()} on {socket.gethostname()})"
    deadline = time.monotonic() + wait
    said, remind_at = None, 0.0
    while True:
        try:
            return resources.enter_context(client.open(name, dp_group))
        except StepringError as error:
            if error.code not in RETRYABLE:
                raise
            now = time.monotonic()
            if now >= deadline:
                message = f"gave up on the stepring daemon after {wait:g} s: {error}"
                raise StepringError(error.code, message) from None
            if error.code != said or now >= remind_at:
                logger.info(
                    "Waiting up to %.0f s for the stepring daemon: %s", deadline - now, error
                )
                said, remind_at = error.code, now + REMINDER_SECONDS
        time.sleep(POLL_SECONDS)
