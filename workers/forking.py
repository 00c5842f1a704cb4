"""Answers the daemon's calls to the fork server: checks a spec, preloads a backend, forks a worker.

A device's runtime and gRPC do not survive a fork, so this process never touches either: it even
runs its checks in a child.
"""

import fcntl
import gc
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from setproctitle import setproctitle

from stepring._shared.die_with_parent import die_with
from stepring.v1.worker_pb2 import Findings, Fork, ForkServerCall, ForkServerReply, Spec
from workers.backends import registry
from workers.errors import WorkerError
from workers.main import main
from workers.platform import checks, device
from workers.transfer import protocols

MAX_CALL_BYTES = 1 << 18
MAX_FDS = 253  # the kernel's limit for one message


class ForkServerHandlers:
    """One handler for each field of `ForkServerCall.body`, under that field's name."""

    def __init__(self, daemon: socket.socket) -> None:
        self._daemon = daemon
        self._fds: list[int] = []

    def serve(self) -> None:
        while True:
            data, self._fds, _, _ = socket.recv_fds(self._daemon, MAX_CALL_BYTES, MAX_FDS)
            if not data:
                return
            call = ForkServerCall.FromString(data)
            name = call.WhichOneof("body") or ""
            reply: ForkServerReply = getattr(self, name)(getattr(call, name))
            for fd in self._fds:
                os.close(fd)
            # A worker's collections then neither scan nor copy the pages of these modules.
            gc.freeze()
            # The daemon would take an empty message for the end.
            reply.findings.SetInParent()
            self._daemon.send(reply.SerializeToString())

    def choose(self, spec: Spec) -> ForkServerReply:
        return _examine(spec, checks.check, registry.choose)

    def check(self, spec: Spec) -> ForkServerReply:
        return _examine(spec, registry.check, protocols.check)

    def preload(self, spec: Spec) -> ForkServerReply:
        # Optional imports of gRPC, such as OpenTelemetry's, then find nothing.
        sys.modules["grpc"] = None  # type: ignore[assignment]
        registry.find(spec.backend).preload(spec)
        del sys.modules["grpc"]
        if device.is_open(spec.device):
            sys.exit(f"importing the {spec.backend} backend has opened the {spec.device} device")
        return ForkServerReply()

    def fork(self, call: Fork) -> ForkServerReply:
        def orphan_a_worker() -> bytes:
            middle = os.getpid()
            if pid := os.fork():
                return str(pid).encode()
            _exit_after(partial(self._become_worker, call, middle))

        return ForkServerReply(pid=int(_in_child(orphan_a_worker)))

    def _become_worker(self, call: Fork, middle: int) -> None:
        os.setsid()
        self._daemon.close()
        _renumber(self._fds, list(call.fds))
        setproctitle(" ".join([sys.executable, "-m", "workers", *call.arguments]))
        # The daemon is a subreaper, so it becomes the parent once the process between has gone.
        while os.getppid() == middle:
            time.sleep(0.001)
        main(call.arguments)


def _examine(spec: Spec, *steps: Callable[[Findings], None]) -> ForkServerReply:
    def find() -> bytes:
        findings = Findings(spec=spec)
        try:
            for check in steps:
                check(findings)
        except WorkerError as error:
            findings.problems.append(str(error))
        return findings.SerializeToString()

    return ForkServerReply(findings=Findings.FromString(_in_child(find)))


def _in_child(work: Callable[[], bytes]) -> bytes:
    """The daemon has the deadline, and kills this whole process group when it passes."""
    result, parent = os.memfd_create("result"), os.getpid()

    def run() -> None:
        die_with(parent)
        os.write(result, work())

    if not (pid := os.fork()):
        _exit_after(run)
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        sys.exit(f"its child ended with status {code}")
    with os.fdopen(result, "rb") as file:
        file.seek(0)
        return file.read()


def _exit_after(work: Callable[[], object]) -> NoReturn:
    """A forked child must never return into its parent's loop."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _renumber(fds: list[int], numbers: list[int]) -> None:
    """By way of higher numbers, since the two lists can overlap."""
    floor = max(*fds, *numbers) + 1
    parked = [fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(parked, numbers, strict=True):
        os.dup2(fd, number, inheritable=number <= 2)
        os.close(fd)
