"""Resolves the model in a child that the fork server forks before it imports torch.

So the two imports run side by side, and transformers leaves out the part of itself that needs
torch, which takes longer than all the rest.
"""

import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec

from setproctitle import setproctitle

from stepring._shared.die_with_parent import die_with
from stepring.v1.worker_pb2 import ForkServerReply
from workers.calls import receive
from workers.children import exit_after


def start(calls: socket.socket, parents_own: socket.socket) -> Callable[[], None]:
    """Returns what ends and reaps the child. It takes one call, and may leave it unanswered."""
    parent = os.getpid()
    with calls:
        if not (pid := os.fork()):
            parents_own.close()
            exit_after(partial(_answer_once, calls, parent))

    def stop() -> None:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    return stop


def import_without_torch() -> None:
    if "transformers" not in sys.modules:
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch is missing
        torch, sys.modules["torch"] = sys.modules.get("torch"), None  # type: ignore[assignment]
        import_module("transformers")
        # This package's own code only indexes every model's source, as the line above just has.
        if "transformers.models" not in sys.modules and (spec := find_spec("transformers.models")):
            sys.modules[spec.name] = module_from_spec(spec)
        import_module("workers.resolver.model")
        del sys.modules["torch"]
        if torch:
            sys.modules["torch"] = torch


def _answer_once(calls: socket.socket, parent: int) -> None:
    die_with(parent)
    setproctitle("stepring resolver")
    import_without_torch()
    from workers.resolver.model import resolve

    if received := receive(calls):
        model = resolve(received.call.resolve)
        # A few classes do need torch. The daemon then asks the fork server itself.
        if "torch" not in (model.failure.message + model.no_tokenizer).lower():
            received.answer(ForkServerReply(model=model))
