"""Launches passes without waiting for earlier ones, which may still be in the later stages."""

from collections import deque
from collections.abc import Callable

from workers.backends.base import Backend
from workers.engine.launcher import Launcher
from workers.sampling.pending import Pending
from workers.sampling.prompt_logprobs import score_prompts
from workers.sequence import Row, Sampled, Sequence


class StageLauncher(Launcher):
    """Passes are read in order, and `unread` is the latest. A row's tokens must all be known."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.overlaps = True  # with the other stages, also where the host is the device
        # Bounded by the requests in flight, since each is answered only once its passes are read.
        self._queue: deque[tuple[Pending, list[Callable[[Sampled], None]]]] = deque()

    def sample(self, rows: list[Row]) -> list[Sequence]:
        backend = self._backend
        if backend.is_last_stage:
            self.scores = score_prompts(
                rows, backend.logits_after, backend.spec, backend.leads_group
            )
        self._enqueue(backend.sample([row.sequence for row in rows]))
        return [row.sequence for row in rows if row.samples]

    def mark(self) -> None:
        self._enqueue(Pending(self._backend.device))

    def is_unread(self, pending: Pending) -> bool:
        with self.lock:
            return any(each is pending for each, _ in self._queue)

    def read(self, pending: Pending) -> None:
        """On any thread. It reads those before `pending` too."""
        while oldest := self._oldest_until(pending):
            oldest.wait()
            with self.lock:
                if self._queue and self._queue[0][0] is oldest:
                    sampled, callbacks = oldest.result(), self._queue[0][1]
                    while callbacks:
                        callbacks.pop(0)(sampled)
                    self._queue.popleft()
                    if not self._queue:
                        self.unread = None

    def abandon(self) -> None:
        with self.lock:
            super().abandon()
            self._queue.clear()

    def _enqueue(self, pending: Pending) -> None:
        with self.lock:
            self.check()
            self.unread, self._callbacks = pending, []
            self._queue.append((pending, self._callbacks))

    def _oldest_until(self, pending: Pending) -> Pending | None:
        with self.lock:
            return self._queue[0][0] if self.is_unread(pending) else None
