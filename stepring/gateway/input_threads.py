"""Threads for the work that grows with a request's body, which leave the GIL to the event loop."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import grpc

from stepring import StepringError

T = TypeVar("T")
THREADS = 4  # for small requests, and as many for large ones
SMALL_BODY_BYTES = 64 << 10
# CPU seconds of Python. A small request that takes longer starts again as a large one.
SMALL_SECONDS, MAX_SECONDS = 0.05, 10.0
SLICE_SECONDS = 0.001
# A thread can be paused while it holds a lock that the one whose turn it is needs.
TURN_TIMEOUT = 1.0

_turn = threading.Lock()  # one for the process, as the GIL is


class _Stopped(BaseException):
    """No `Exception`, which a template could catch."""


class GilShare:
    """Python that is busy in a thread makes the loop wait 5 ms for the GIL at every socket event.

    So one thread at a time runs its Python, and rests after each millisecond. It is paused, or
    stopped, from a profile hook, since a chat template has no place of its own for that.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds
        self.is_wanted = True
        self._has_turn = False
        self._cpu_time = self._slice_end = 0.0

    def call(self, work: Callable[[], T]) -> T:
        self._begin_slice()
        try:
            sys.setprofile(self._on_call)
            return work()
        finally:
            try:
                sys.setprofile(None)  # the hook may raise here too, and Python then removes it
            finally:
                self._end_slice()

    def _on_call(self, _: object, event: str, __: object) -> None:
        if time.perf_counter() > self._slice_end:
            spent = time.thread_time() - self._cpu_time
            self.seconds_left -= spent
            # In proportion, so that the loop catches up after a long call into C.
            time.sleep(spent / 2)
            self._end_slice()
            time.sleep(0)  # or this thread would always be the first to take the turn again
            self._begin_slice()
        # Python ignores what is raised as a generator is closed, which is a "call" too.
        if event == "c_call" and (self.seconds_left <= 0 or not self.is_wanted):
            raise _Stopped

    def _begin_slice(self) -> None:
        self._has_turn = _turn.acquire(timeout=TURN_TIMEOUT)
        self._cpu_time = time.thread_time()
        self._slice_end = time.perf_counter() + SLICE_SECONDS

    def _end_slice(self) -> None:
        if self._has_turn:
            self._has_turn = False
            _turn.release()


class InputThreads:
    """Small requests never wait for a thread behind large ones."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(THREADS, "small input")
        self._large = ThreadPoolExecutor(THREADS, "large input")

    async def run(self, work: Callable[[GilShare], T], body_bytes: int) -> T:
        """`work` may be started twice."""
        if body_bytes <= SMALL_BODY_BYTES:
            with suppress(_Stopped):
                return await _run(self._small, work, SMALL_SECONDS)
        try:
            return await _run(self._large, work, MAX_SECONDS)
        except _Stopped:
            message = f"the messages took over {MAX_SECONDS:g} CPU seconds to render; send fewer"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, "messages") from None


async def _run(threads: ThreadPoolExecutor, work: Callable[[GilShare], T], seconds: float) -> T:
    share = GilShare(seconds)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, share)
    finally:
        share.is_wanted = False
