"""For the calls that a request needs before it is queued: for its grammar and its images."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.driver import RETRYABLE, WATCH_SECONDS, Options
from stepring.timeouts import RETRY_SECONDS

T = TypeVar("T")


async def when_reachable(
    call: Callable[[], Awaitable[T]],
    client: AsyncClient,
    options: Options,
    require_open: Callable[[], object],
) -> T:
    """Sits out a restart of the daemon for as long as a queued request would."""
    pause, down_for, unreachable_for = RETRY_SECONDS, 0.0, 0.0
    while True:
        started = time.monotonic()
        try:
            return await call()
        except StepringError as error:
            if error.code not in RETRYABLE or error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
            why = str(error)
        heard = None
        with suppress(StepringError):
            heard = await client.status(WATCH_SECONDS)
        await asyncio.sleep(pause)
        require_open()
        # Time that this process spent frozen is not the daemon's fault.
        seconds = min(time.monotonic() - started, pause + WATCH_SECONDS)
        down_for, unreachable_for = down_for + seconds, 0 if heard else unreachable_for + seconds
        if giving_up := options.overdue(down_for, unreachable_for, why):
            raise giving_up
        pause = min(2 * pause, WATCH_SECONDS)
