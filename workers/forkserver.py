"""Pays for the imports once, and forks a worker whenever the daemon asks.

A device's runtime and gRPC do not survive a fork, so this process never touches either: it even
runs its checks in a child.
"""

import fcntl
import gc
import importlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from setproctitle import setproctitle

from stepring.v1.worker_pb2 import Findings, Fork, Order, Outcome, Spec
from workers import __main__ as worker
from workers import backends
from workers.errors import WorkerError
from workers.platform.process import die_with, prepare
from workers.transfer import transport

MAX_ORDER_BYTES = 1 << 18
MAX_FDS = 253  # the kernel's limit for one message


class Orders:
    """One handler for each field of `Order.body`, under that field's name."""

    def __init__(self, daemon: socket.socket) -> None:
        self._daemon = daemon
        self._fds: list[int] = []

    def serve(self) -> None:
        while True:
            data, self._fds, _, _ = socket.recv_fds(self._daemon, MAX_ORDER_BYTES, MAX_FDS)
            if not data:
                return
            order = Order.FromString(data)
            name = order.WhichOneof("body") or ""
            outcome: Outcome = getattr(self, name)(getattr(order, name))
            for fd in self._fds:
                os.close(fd)
            # A worker's collections then neither scan nor copy the pages of these modules.
            gc.freeze()
            # The daemon would take an empty message for the end.
            outcome.findings.SetInParent()
            self._daemon.send(outcome.SerializeToString())

    def choose(self, spec: Spec) -> Outcome:
        from workers.platform import device

        return _examine(spec, device.check, backends.choose)

    def check(self, spec: Spec) -> Outcome:
        return _examine(spec, backends.check, transport.check)

    def preload(self, spec: Spec) -> Outcome:
        from workers.platform import device

        # Optional imports of gRPC, such as OpenTelemetry's, then find nothing.
        sys.modules["grpc"] = None  # type: ignore[assignment]
        backends.find(spec.backend).preload(spec)
        del sys.modules["grpc"]
        if device.is_open(spec.device):
            sys.exit(f"importing the {spec.backend} backend has opened the {spec.device} device")
        return Outcome()

    def fork(self, order: Fork) -> Outcome:
        def orphan_a_worker() -> bytes:
            middle = os.getpid()
            if pid := os.fork():
                return str(pid).encode()
            _exit_after(partial(self._become_worker, order, middle))

        return Outcome(pid=int(_in_child(orphan_a_worker)))

    def _become_worker(self, order: Fork, middle: int) -> None:
        os.setsid()
        self._daemon.close()
        _renumber(self._fds, list(order.fds))
        setproctitle(" ".join([sys.executable, "-m", "workers", *order.arguments]))
        # The daemon is a subreaper, so it becomes the parent once the process between has gone.
        while os.getppid() == middle:
            time.sleep(0.001)
        worker.main(order.arguments)


def _examine(spec: Spec, *checks: Callable[[Findings], None]) -> Outcome:
    def find() -> bytes:
        findings = Findings(spec=spec)
        try:
            for check in checks:
                check(findings)
        except WorkerError as error:
            findings.problems.append(str(error))
        return findings.SerializeToString()

    return Outcome(findings=Findings.FromString(_in_child(find)))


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


def main(parent_pid: str, socket_fd: str) -> None:
    prepare(int(parent_pid))
    gc.disable()  # importing torch makes little garbage, and would scan its heap many times
    importlib.import_module("workers.rpc.serve")
    gc.freeze()
    gc.enable()
    Orders(socket.socket(fileno=int(socket_fd))).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
