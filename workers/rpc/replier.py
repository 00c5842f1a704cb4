"""Answers a round as soon as its last pass is done, whatever the main thread is launching by then.

The scheduler sends a further step only on an answer. If that waited behind a slow launch, the step
would come too late for the device.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from stepring.v1.worker_pb2 import Reply
from workers.engine.launcher import Launcher
from workers.platform.device import set_device
from workers.rpc.step_control import StepControl
from workers.sampling.pending import Pending


class Replier:
    """Lives as long as its launcher."""

    def __init__(
        self, launcher: Launcher, control: StepControl, device: str, device_id: int
    ) -> None:
        self._launcher = launcher
        self._control = control
        # A pass is read before the next is watched, so one at most waits for this thread: in a
        # pipeline, one for each request in flight.
        self._thread = ThreadPoolExecutor(1, "replier", set_device, (device, device_id))
        self._watched: Pending | None = None
        self._unanswered: deque[Future[Reply]] = deque()  # bounded by the schedulers' windows

    @property
    def has_unanswered(self) -> bool:
        return bool(self._unanswered)

    def when_done(self, answer: Callable[[], Reply]) -> Reply | Future[Reply]:
        """Replies keep their order, since each is made under the launcher's lock."""
        with self._launcher.lock:
            self._launcher.check()
            if (unread := self._launcher.unread) is None:
                return answer()
            self._unanswered.append(future := Future[Reply]())
            self._launcher.then(lambda _: self._answer_oldest(answer()))
        if unread is not self._watched:
            self._watched = unread
            self._thread.submit(self._watch, unread)
        return future

    def fail(self, error: Exception) -> None:
        with self._launcher.lock:
            self._launcher.abandon()
            while self._unanswered:
                self._unanswered.popleft().set_exception(error)

    def _answer_oldest(self, reply: Reply) -> None:
        self._unanswered.popleft().set_result(reply)

    def _watch(self, pending: Pending) -> None:
        try:
            self._launcher.read(pending)
        except Exception as error:
            with self._launcher.lock:
                # Otherwise the failure is known, and the mesh may have recovered from it since.
                if self._launcher.is_unread(pending):
                    self._control.fail(error)
                    self.fail(error)
