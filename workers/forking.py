"""Answers the daemon's calls: resolves a model, checks a spec, preloads a backend, forks a worker.

A device's runtime and gRPC do not survive a fork, so this process never touches either: it even
runs its checks in a child.
"""

import fcntl
import gc
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from setproctitle import setproctitle

from stepring.v1.worker_pb2 import Failure, Findings, Fork, ForkServerReply, Resolve, Spec
from workers.backends import registry
from workers.calls import Received, receive
from workers.children import exit_after, in_child
from workers.errors import WorkerError
from workers.grammars.matchers import tokenizer_for
from workers.lora import checks as lora_checks
from workers.main import main
from workers.platform import checks, device
from workers.platform.failures import failure_kind
from workers.transfer import protocols

_CHECKS = registry.check, protocols.check
_COSTLY_CHECKS = lora_checks.check, registry.dry_run


class ForkServerHandlers:
    """One handler for each field of `ForkServerCall.body`, under that field's name."""

    _received: Received

    def serve(self, daemon: socket.socket, stop_early_resolver: Callable[[], None] | None) -> None:
        while received := receive(daemon):
            if stop_early_resolver:  # the daemon has its answer by now, or wants none
                stop_early_resolver()
                stop_early_resolver = None
            self._received = received
            name = received.call.WhichOneof("body") or ""
            reply: ForkServerReply = getattr(self, name)(getattr(received.call, name))
            # A worker's collections then neither scan nor copy the pages of these modules.
            gc.freeze()
            received.answer(reply)

    def resolve(self, call: Resolve) -> ForkServerReply:
        """With torch, which the model's own code may need. See workers/resolver/early.py."""

        def find() -> bytes:
            from workers.resolver.model import resolve

            return ForkServerReply(model=resolve(call)).SerializeToString()

        return ForkServerReply.FromString(in_child(find))

    def choose(self, spec: Spec) -> ForkServerReply:
        return _examine(spec, checks.check, registry.choose, _resolve_draft)

    def check(self, spec: Spec) -> ForkServerReply:
        return _examine(spec, *_CHECKS, *_COSTLY_CHECKS)

    def check_fully(self, spec: Spec) -> ForkServerReply:
        costly = (partial(each, is_load_near=False) for each in _COSTLY_CHECKS)
        return _examine(spec, *_CHECKS, *costly)

    def preload(self, spec: Spec) -> ForkServerReply:
        # Optional imports of gRPC, such as OpenTelemetry's, then find nothing.
        sys.modules["grpc"] = None  # type: ignore[assignment]
        registry.find(spec.backend).preload(spec)
        del sys.modules["grpc"]
        # It would stall an accelerator for many passes. On a cpu the start matters more.
        if spec.device != "cpu" and not spec.vocabulary.problem:
            tokenizer_for(spec.vocabulary)
        if device.is_open(spec.device):
            sys.exit(f"importing the {spec.backend} backend has opened the {spec.device} device")
        return ForkServerReply()

    def fork(self, call: Fork) -> ForkServerReply:
        def orphan_a_worker() -> bytes:
            middle = os.getpid()
            if not (pid := os.fork()):
                exit_after(partial(self._become_worker, call, middle))
            return str(pid).encode()

        return ForkServerReply(pid=int(in_child(orphan_a_worker)))

    def _become_worker(self, call: Fork, middle: int) -> None:
        os.setsid()
        self._received.daemon.close()
        os.close(self._received.page)
        _renumber(self._received.fds, list(call.fds))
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
            is_config = failure_kind(error) == Failure.KIND_CONFIG
            (findings.problems if is_config else findings.faults).append(str(error))
        return findings.SerializeToString()

    return ForkServerReply(findings=Findings.FromString(in_child(find)))


def _resolve_draft(findings: Findings) -> None:
    if findings.spec.draft_model_dir:
        from workers.resolver import draft

        draft.check(findings)


def _renumber(fds: list[int], numbers: list[int]) -> None:
    """By way of higher numbers, since the two lists can overlap."""
    floor = max(*fds, *numbers) + 1
    parked = [fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(parked, numbers, strict=True):
        os.dup2(fd, number, inheritable=number <= 2)
        os.close(fd)
