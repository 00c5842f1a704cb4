"""Keeps each round of the event loop short, however much work is ready to run."""

import asyncio
import sys
import time
from collections import deque

SLICE_SECONDS = 0.002
# About what fits in a slice. Waking all would take as long as the work.
WOKEN_AT_ONCE = 32


def let_threads_in() -> None:
    """A thread asks for the GIL only once it has been held for the switch interval without a break.

    Rounds that are shorter than that would starve the thread that brings gRPC's answers.
    """
    sys.setswitchinterval(min(sys.getswitchinterval(), SLICE_SECONDS / 2))


class Pacer:
    """One kind of work, which gets a slice of each round. What does not fit waits in line.

    An `await` that has its result at hand lets no other task run, and the loop polls its sockets
    only when every task that was ready has run. So each short piece of work starts with a `turn`.
    """

    def __init__(self) -> None:
        self._slice_end: float | None = None
        self._is_round_ending = False
        self._waiting = 0
        self._line: deque[asyncio.Future[None]] = deque()
        self._woken_too_late: list[asyncio.Future[None]] = []

    def try_turn(self) -> bool:
        return not self._waiting and self._has_time()

    async def turn(self) -> None:
        if self.try_turn():
            return
        self._waiting += 1
        try:
            await self._wait_in(self._line)
            while not self._has_time():
                await self._wait_in(self._woken_too_late)
        finally:
            self._waiting -= 1

    def wake(self, sleeper: asyncio.Future[None]) -> None:
        """In its turn. Woken all at once, most would only go back to sleep in another line."""
        self._line.append(sleeper)
        self._end_round_soon()

    def _wait_in(
        self, line: deque[asyncio.Future[None]] | list[asyncio.Future[None]]
    ) -> asyncio.Future[None]:
        line.append(place := asyncio.get_running_loop().create_future())
        self._end_round_soon()
        return place

    def _has_time(self) -> bool:
        if self._slice_end is None:
            self._slice_end = time.perf_counter() + SLICE_SECONDS
            self._end_round_soon()
            return True
        return time.perf_counter() < self._slice_end

    def _end_round_soon(self) -> None:
        if not self._is_round_ending:
            self._is_round_ending = True
            asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._slice_end, self._is_round_ending = None, False
        if self._line or self._woken_too_late:
            self._line.extendleft(reversed(self._woken_too_late))
            self._woken_too_late.clear()
            for _ in range(min(len(self._line), WOKEN_AT_ONCE)):
                if not (place := self._line.popleft()).cancelled():
                    place.set_result(None)
            self._end_round_soon()
