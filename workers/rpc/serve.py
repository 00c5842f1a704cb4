"""The serve loop: one thread for each lane reads calls, runs their handlers and replies."""

import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from shm import PeerGone, Reader, Ring, Writer
from stepring.v1.worker_pb2 import Call, Failure, Nothing, Reply
from workers.errors import WorkerError
from workers.platform.failures import failure_kind
from workers.rpc.handlers import Handlers

IDLE_TIMEOUT = 3600.0
REPORT_TIMEOUT = 5.0


class Lane:
    """This worker's ends of a lane's two rings."""

    def __init__(self, call_fds: str, reader: str, reply_fds: str) -> None:
        self._calls = Reader(_attach(call_fds), int(reader))
        self._replies = Writer(_attach(reply_fds))
        self._replying = threading.Lock()

    def serve(self, handlers: Handlers, is_step_lane: bool = False) -> None:
        """Returns when the daemon closes the lane."""
        try:
            while True:
                try:
                    call = Call.FromString(self._calls.recv(IDLE_TIMEOUT))
                except TimeoutError:
                    continue
                if is_step_lane and not call.HasField("run"):
                    handlers.rank.drain()  # so that no other call meets a running pass
                reply = _answer(handlers, call)
                if isinstance(reply, Future):
                    reply.add_done_callback(partial(self._send_late, handlers, call))
                else:
                    reply.id = call.id
                    self.send(reply, call.timeout)
        except PeerGone:
            return

    def send(self, reply: Reply, timeout: float) -> None:
        with self._replying:
            self._replies.send(reply.SerializeToString(), timeout)

    def _send_late(self, handlers: Handlers, call: Call, done: Future[Reply]) -> None:
        """A handler that would hold up its lane returns a future, and works on another thread."""
        try:
            reply = done.result()
        except Exception as error:
            reply = _failure(handlers, error)
        reply.id = call.id
        with suppress(PeerGone):
            self.send(reply, call.timeout)


def serve(handlers: Handlers, lanes: dict[str, Lane], heartbeat_seconds: float) -> None:
    def report_unasked(crash: threading.ExceptHookArgs) -> None:
        if isinstance(crash.exc_value, Exception):
            lanes["control"].send(_failure(handlers, crash.exc_value), REPORT_TIMEOUT)

    threading.excepthook = report_unasked

    def beat() -> None:
        while True:
            time.sleep(heartbeat_seconds)
            with suppress(PeerGone, TimeoutError):  # the daemon is stopping, or stopped
                lanes["control"].send(Reply(heartbeat=Nothing()), REPORT_TIMEOUT)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    for name, lane in lanes.items():
        if name != "step":
            threading.Thread(target=lane.serve, args=(handlers,), name=name, daemon=True).start()
    lanes["step"].serve(handlers, is_step_lane=True)


def _attach(fds: str) -> Ring:
    return Ring.attach([int(fd) for fd in fds.split(",")])


def _answer(handlers: Handlers, call: Call) -> Reply | Future[Reply]:
    try:
        reply: Reply | Future[Reply] = getattr(handlers, call.WhichOneof("body") or "")(call)
    except Exception as error:
        return _failure(handlers, error)
    return reply


def _failure(handlers: Handlers, error: Exception) -> Reply:
    handlers.rank.control.note(error)
    message = str(error)
    if not isinstance(error, WorkerError):
        traceback.print_exception(error)
        message = f"{type(error).__name__}: {message}"
    # A path that is not UTF-8 leaves surrogates in the text, which protobuf refuses.
    message = message.encode(errors="replace").decode()
    return Reply(failure=Failure(kind=failure_kind(error), message=message))
