"""Ends for an asyncio loop. Use and close them on that loop's thread."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from shm._ring import ffi, lib
from shm.errors import RingError
from shm.ring import End, Ring

_WATCH_SECONDS = lib.RING_WATCH_MS / 1000
# uvloop rounds a delay to milliseconds, and would spin through a shorter one.
_TIMER_SLACK = 0.001
_IDLE_SECONDS = 3600.0


class _AsyncEnd(End):
    def __init__(self, ring: Ring, reader: int | None) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watch_timer: asyncio.TimerHandle | None = None
        super().__init__(ring, reader, blocking=False, spin=0)
        self._eventfd = ring.fds[self._end.slot + 1]

    def close(self) -> None:
        self._leave_loop()
        self._wake()
        super().close()

    def _refuse_second_task(self) -> None:
        if self._waiter is not None:
            raise RingError(f"{self._name(self._end.slot)} is in use by another task; take turns")

    async def _pause(self, status: int) -> None:
        """Waits until an unfinished C call is worth resuming. Any other status is raised."""
        if status not in (lib.RING_ARMED, lib.RING_AGAIN):
            raise self._error(status)
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._leave_loop()
            loop.add_reader(self._eventfd, self._on_eventfd)
            self._loop = loop
        if self._watch_timer is None:
            self._schedule_watch(loop)
        delay = 0.0
        if status == lib.RING_ARMED:
            delay = self._end.deadline - time.monotonic() + _TIMER_SLACK
        self._waiter = loop.create_future()
        timer = loop.call_later(delay, self._wake)
        try:
            await self._waiter
        finally:
            timer.cancel()
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _on_eventfd(self) -> None:
        lib.ring_acknowledge(self._ring, self._end)
        self._wake()

    def _schedule_watch(self, loop: asyncio.AbstractEventLoop) -> None:
        # On a common beat, so that a loop with many idle ends wakes once for all of them.
        delay = _WATCH_SECONDS - (loop.time() + 2 * _TIMER_SLACK) % _WATCH_SECONDS
        self._watch_timer = loop.call_later(delay + 2 * _TIMER_SLACK, self._watch, loop)

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        self._watch_timer = None
        if lib.ring_watch(self._ring, self._end):
            self._wake()
        if self._waiter is not None:
            self._schedule_watch(loop)

    def _leave_loop(self) -> None:
        if self._watch_timer is not None:
            self._watch_timer.cancel()
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._eventfd)
        self._loop = self._watch_timer = None


class AsyncWriter(_AsyncEnd):
    def __init__(self, ring: Ring) -> None:
        super().__init__(ring, None)
        self._slot_of = ring._slot_of

    def readmit(self, reader: int) -> None:
        """Lets a new reader take the place of one that is gone. It starts at the next message."""
        self._refuse_second_task()
        lib.ring_readmit(self._ring, self._end, self._slot_of(reader))

    def send_now(self, data: bytes) -> bool:
        """Like `send`, unless that would wait or raise. Then no reader sees any of `data`."""
        self._refuse_second_task()
        return not lib.ring_send(self._ring, self._end, data, len(data), 0, False)

    async def send(self, data: bytes, timeout: float) -> None:
        """Queues `data` for every reader. If it times out or is cancelled, no reader sees any."""
        self._refuse_second_task()
        resume = False
        while status := lib.ring_send(self._ring, self._end, data, len(data), timeout, resume):
            await self._pause(status)
            resume = True


class AsyncReader(_AsyncEnd):
    def __init__(self, ring: Ring, index: int = 0) -> None:
        self._take: Callable[[bytes], object] | None = None
        super().__init__(ring, index)

    async def recv(self, timeout: float) -> bytes:
        """Returns the next message. A timeout or a cancellation loses nothing."""
        self._refuse_second_task()
        resume = False
        while (size := lib.ring_recv(self._ring, self._end, timeout, resume)) < 0:
            await self._pause(size)
            resume = True
        return ffi.unpack(self._end.message, size)

    async def pass_to(self, take: Callable[[bytes], object]) -> NoReturn:
        """Gives each message to `take`, until that or the ring raises.

        The loop calls `take` as soon as it sees the eventfd, with no task to wake in between.
        """
        self._refuse_second_task()
        self._take = take
        try:
            while True:
                await self._pause(self._drain(take))
        finally:
            self._take = None

    def _drain(self, take: Callable[[bytes], object]) -> int:
        while (size := lib.ring_recv(self._ring, self._end, _IDLE_SECONDS, False)) >= 0:
            take(ffi.unpack(self._end.message, size))
        return size

    def _on_eventfd(self) -> None:
        lib.ring_acknowledge(self._ring, self._end)
        if (waiter := self._waiter) is None or waiter.done():
            return
        try:
            if self._take is None or self._drain(self._take) != lib.RING_ARMED:
                self._wake()
        except Exception as error:
            if waiter.done():
                raise
            waiter.set_exception(error)
