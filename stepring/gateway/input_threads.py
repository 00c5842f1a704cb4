"""Threads for the work that grows with a request's body, which leave the GIL to the event loop."""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from stepring import StepringError

T = TypeVar("T")
THREADS = 4  # for small requests, and as many for large ones
SMALL_BODY_BYTES = 64 << 10
# CPU seconds of Python. A small request that takes longer starts again as a large one.
SMALL_SECONDS, MAX_SECONDS = 0.05, 10.0
SLICE_SECONDS = 0.001
# An exception in place of one of these calls would leave a lock held.
UNLOCKING = "__exit__", "release"

_running: set["GilShare"] = set()  # one for the process, as the GIL is


class _Stopped(BaseException):
    """No `Exception`, which a template could catch."""


class GilShare:
    """Python that is busy in a thread makes the loop wait 5 ms for the GIL at every socket event.

    So it rests after each millisecond, for so long that all such threads together leave the GIL
    free a part of the time. That is done from a profile hook, which can also stop it, since a chat
    template has no place of its own for either.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds_left = seconds
        self.is_wanted = True
        self._cpu_time = self._slice_end = 0.0

    def call(self, work: Callable[[], T]) -> T:
        _running.add(self)
        self._begin_slice()
        try:
            sys.setprofile(self._on_call)
            return work()
        finally:
            try:
                sys.setprofile(None)  # the hook may raise here too, and Python then removes it
            finally:
                _running.remove(self)

    def _on_call(self, _: object, event: str, function: Any) -> None:
        if time.perf_counter() > self._slice_end:
            spent = time.thread_time() - self._cpu_time
            self.seconds_left -= spent
            # In proportion, so that the loop also catches up after a long call into C.
            time.sleep(spent * (len(_running) - 0.5))
            self._begin_slice()
        must_stop = self.seconds_left <= 0 or not self.is_wanted
        # Not at a "call", since Python ignores what is raised as a generator is closed.
        if must_stop and event == "c_call" and function.__name__ not in UNLOCKING:
            raise _Stopped

    def _begin_slice(self) -> None:
        self._cpu_time = time.thread_time()
        self._slice_end = time.perf_counter() + SLICE_SECONDS


class InputThreads:
    """Small requests never wait for a thread behind large ones."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(THREADS, "small input")
        self._large = ThreadPoolExecutor(THREADS, "large input")
        # One, or the parser's long calls into C could follow each other with no rest between.
        self._parser = ThreadPoolExecutor(1, "large JSON")

    async def parse(self, work: Callable[[], T], body_bytes: int) -> T:
        return await self._run(lambda share: share.call(work), body_bytes, self._parser)

    async def run(self, work: Callable[[GilShare], T], body_bytes: int) -> T:
        """`work` may be started twice."""
        return await self._run(work, body_bytes, self._large)

    async def _run(
        self, work: Callable[[GilShare], T], body_bytes: int, large: ThreadPoolExecutor
    ) -> T:
        if body_bytes <= SMALL_BODY_BYTES:
            with suppress(_Stopped):
                return await _run_in(self._small, work, SMALL_SECONDS)
        try:
            return await _run_in(large, work, MAX_SECONDS)
        except _Stopped:
            message = f"preparing the prompt took over {MAX_SECONDS:g} CPU seconds; send less"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message) from None


async def _run_in(threads: ThreadPoolExecutor, work: Callable[[GilShare], T], seconds: float) -> T:
    share = GilShare(seconds)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, share)
    finally:
        share.is_wanted = False
