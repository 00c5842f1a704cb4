"""How the other lanes' threads hold, skip and abort the main thread's steps."""

import signal
import threading

from stepring._shared.kept_names import KV, WEIGHTS
from stepring.v1.worker_pb2 import Failure
from workers.errors import HaltedError
from workers.platform.failures import failure_kind
from workers.store import Store

HOLD_TIMEOUT = 60.0
ABORT_SIGNAL = signal.SIGUSR2


class StepControl:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.broken = False  # a pass did not finish, so KV and collectives are in doubt
        self.device_faulted = False  # that stays with the process
        self.abortable = False  # the main thread clears it when its step has ended
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._last_started = 0
        self.open()
        signal.signal(ABORT_SIGNAL, self._abort)
        signal.siginterrupt(ABORT_SIGNAL, False)

    def open(self) -> None:
        """Forgets all that it was told: the next call may come from a new master."""
        with self._lock:
            self._held = self._halted = False
            self._ended_epoch = self._skip_after = 0

    def enter(self, call_id: int) -> int:
        """Comes before each step. Returns the last epoch whose requests it must skip."""
        with self._lock:
            if self._held and not self._changed.wait_for(self._may_go_on, HOLD_TIMEOUT):
                raise TimeoutError(f"the daemon held the step lane for over {HOLD_TIMEOUT:g} s")
            if self._halted or self.broken:
                raise HaltedError("the step was skipped, since this rank has halted")
            self._last_started = call_id
            ended_epoch = self._ended_epoch if call_id > self._skip_after else 0
        self.abortable = True
        if self._halted:  # its signal may have come just too early
            self._abort()
        return ended_epoch

    def hold(self) -> int:
        """Lets no step start until `release`. Returns the id of the last call that did."""
        with self._lock:
            self._held = True
            return self._last_started

    def abandon(self, epoch: int, after: int) -> None:
        with self._lock:
            self._ended_epoch, self._skip_after = epoch, after

    def release(self) -> None:
        with self._lock:
            self._held = False
            self._changed.notify()

    def halt(self, abort: bool) -> None:
        with self._lock:
            self._halted = True
            self._changed.notify()
        if abort:
            signal.pthread_kill(threading.main_thread().ident or 0, ABORT_SIGNAL)

    def fail(self, error: Exception) -> None:
        """On any thread. No further step starts."""
        self.broken = True
        self.note(error)

    def note(self, error: Exception) -> None:
        """On any thread. The next worker must find nothing that a failing device has held."""
        if failure_kind(error) == Failure.KIND_DEVICE:
            self.device_faulted = True
            self._store.drop(*self._store.names(KV), *self._store.names(WEIGHTS))

    def _may_go_on(self) -> bool:
        return self._halted or not self._held

    def _abort(self, *_: object) -> None:
        """Python runs this on the main thread, as soon as the present kernel has returned."""
        if self.abortable and self._halted:
            self.abortable, self.broken = False, True
            raise HaltedError("the forward pass was aborted")
