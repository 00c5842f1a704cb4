"""How the other lanes' threads hold, skip and abort the main thread's steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from workers.errors import HaltedError

HOLD_TIMEOUT = 60.0
ABORT_SIGNAL = signal.SIGUSR2


class Gate:
    def __init__(self) -> None:
        self.broken = False  # a pass did not finish, so KV and collectives are in doubt
        self._changed = threading.Condition()
        self._abortable = False
        self._last_started = 0
        self.open()
        signal.signal(ABORT_SIGNAL, self._abort)
        signal.siginterrupt(ABORT_SIGNAL, False)

    def open(self) -> None:
        """Forgets all that it was told: the next call may come from a new master."""
        with self._changed:
            self._held = self._halted = False
            self._ended_epoch = self._skip_after = 0

    @contextmanager
    def passing(self, call_id: int) -> Iterator[None]:
        """The main thread runs each step inside this."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._halted or not self._held, HOLD_TIMEOUT):
                raise TimeoutError(f"the daemon held the step lane for over {HOLD_TIMEOUT:g} s")
            if self._halted or self.broken:
                raise HaltedError("the step was skipped, since this rank has halted")
            self._last_started = call_id
        try:
            self._abortable = True
            yield
        except Exception:
            self.broken = True
            raise
        finally:
            self._abortable = False

    def is_abandoned(self, call_id: int, epoch: int) -> bool:
        with self._changed:
            return epoch <= self._ended_epoch and call_id > self._skip_after

    def hold(self) -> int:
        """Lets no step start until `release`. Returns the id of the last call that did."""
        with self._changed:
            self._held = True
            return self._last_started

    def abandon(self, epoch: int, after: int) -> None:
        with self._changed:
            self._ended_epoch, self._skip_after = epoch, after

    def release(self) -> None:
        with self._changed:
            self._held = False
            self._changed.notify()

    def halt(self, abort: bool) -> None:
        with self._changed:
            self._halted = True
            self._changed.notify()
        if abort:
            signal.pthread_kill(threading.main_thread().ident or 0, ABORT_SIGNAL)

    def _abort(self, *_: object) -> None:
        """Python runs this on the main thread, as soon as the present kernel has returned."""
        if self._abortable and self._halted:
            self._abortable, self.broken = False, True
            raise HaltedError("the forward pass was aborted")
