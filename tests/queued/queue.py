"""A stream's queue of work, which another thread runs as late as it may."""

import math
import threading
import time
from collections import deque

import torch

DEPTH = 20_000  # launches, after which the host has to wait, as it does for a real queue
TIMEOUT = 600


class Queue:
    """Holds work back until someone waits for it, or the host has queued nothing for `lull` s.

    A wait for one place runs nothing behind that place. A failure drops the work that follows it,
    and every wait raises it: a kernel's for good, and a collective's until its group is destroyed.
    """

    def __init__(self, lull=math.inf):
        self.queued = self.done = 0
        self._lull, self._last_launch, self._wanted = lull, 0.0, 0
        self._work = deque()
        self._failure = self._thread = None
        self._closed = False
        lock = threading.Lock()
        self._due, self._progress = threading.Condition(lock), threading.Condition(lock)

    @property
    def is_started(self):
        return self._thread is not None

    def put(self, work):
        with self._due:
            if not self._thread:  # not sooner, since a thread does not survive a fork
                self._thread = threading.Thread(target=self._run, name="device", daemon=True)
                self._thread.start()
            self._work.append(work)
            self.queued += 1
            self._last_launch = time.monotonic()
            if len(self._work) == 1:
                self._due.notify()
        if len(self._work) > DEPTH:
            self.reach(self.queued - DEPTH // 2)

    def reach(self, place, hurries=True):
        """Waits until that many launches have run."""
        with self._due:
            while self.done < place:
                if hurries and self._wanted < place:
                    self._wanted = place
                    self._due.notify()
                if not self._progress.wait(TIMEOUT):
                    raise TimeoutError(f"the device has been stuck for {TIMEOUT} s")
        self.check()

    def drain(self):
        self.reach(self.queued)

    def check(self):
        if self._failure:
            kind, text = self._failure
            raise kind(text)

    def outlive_the_collectives(self):
        """Waits for all work, and forgets a failure of theirs."""
        with self._due:
            self._wanted = self.queued
            self._due.notify()
            self._progress.wait_for(lambda: not self._work, TIMEOUT)
            if self._failure and self._failure[0] is torch.distributed.DistBackendError:
                self._failure = None

    def close(self):
        with self._due:
            self._closed = True
            self._due.notify()
        if self._thread:
            self._thread.join(TIMEOUT)

    def _run(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self._await_work():
                try:
                    if not self._failure:
                        self._work[0]()
                except torch.distributed.DistBackendError as error:
                    self._failure = type(error), str(error)
                except Exception as error:
                    self._failure = RuntimeError, f"CUDA error: device-side assert: {error!r}"
                with self._due:
                    self._work.popleft()
                    self.done += 1
                    if self.done <= self._wanted or not self._work:
                        self._progress.notify_all()

    def _await_work(self):
        with self._due:
            while not self._closed:
                left = self._last_launch + self._lull - time.monotonic()
                if self._work and (self.done < self._wanted or left <= 0 or self._failure):
                    return True
                self._due.wait(min(left, TIMEOUT) if self._work else TIMEOUT)
            return False
