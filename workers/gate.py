"""Decides which queued calls still run, when their epoch has ended before their turn."""

import threading

HOLD_TIMEOUT = 60.0


class Gate:
    """The step thread passes it before each call, and the control thread may hold it shut."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_started = 0
        self._ended_epoch = 0
        self._skip_after = 0

    def admits(self, call_id: int, epoch: int) -> bool:
        self._acquire()
        admitted = epoch > self._ended_epoch or call_id <= self._skip_after
        if admitted:
            self._last_started = call_id
        self._lock.release()
        return admitted

    def hold(self) -> int:
        """Admits nothing until `abandon`. Returns the id of the last call that it admitted."""
        self._acquire()
        return self._last_started

    def abandon(self, epoch: int, after: int) -> None:
        self._ended_epoch, self._skip_after = epoch, after
        self._lock.release()

    def _acquire(self) -> None:
        if not self._lock.acquire(timeout=HOLD_TIMEOUT):
            raise TimeoutError(f"the daemon held the step lane for over {HOLD_TIMEOUT:g} s")
