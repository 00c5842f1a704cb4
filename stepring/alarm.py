"""A deadline that is set for every step and seldom reached."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

# uvloop rounds a delay to milliseconds, and would spin through a shorter one.
_TIMER_SLACK = 0.001


class Alarm:
    """Clearing it, or setting it later than before, leaves the event loop's timer as it is."""

    def __init__(self, on_due: Callable[[], object]) -> None:
        self._on_due = on_due
        self._loop = asyncio.get_running_loop()
        self._due: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0

    def set(self, seconds: float) -> None:
        self._due = due = time.monotonic() + seconds
        if self._timer is None or due < self._timer_due:
            self._start_timer(due)

    def clear(self) -> None:
        self._due = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._due = self._timer = None

    def _start_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = self._loop.call_later(due - time.monotonic() + _TIMER_SLACK, self._look)

    def _look(self) -> None:
        self._timer = None
        if self._due is None:
            return
        if self._due > time.monotonic():
            self._start_timer(self._due)
        else:
            self._due = None
            self._on_due()


class Timeout:
    """`asyncio.timeout` on an Alarm: `with timeout.after(seconds)`, by one task at a time."""

    _task: asyncio.Task[object]  # the latest to enter

    def __init__(self) -> None:
        self._alarm = Alarm(self._interrupt)
        self._has_passed = False

    def after(self, seconds: float) -> Self:
        self._alarm.set(seconds)
        return self

    def close(self) -> None:
        self._alarm.close()

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancelling, self._has_passed = task, task.cancelling(), False

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._alarm.clear()
        is_ours = self._has_passed and self._task.uncancel() <= self._cancelling
        if is_ours and kind is asyncio.CancelledError:
            raise TimeoutError

    def _interrupt(self) -> None:
        self._has_passed = True
        self._task.cancel()
