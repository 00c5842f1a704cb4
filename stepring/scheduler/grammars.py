"""Has a request's grammar compiled before it is queued, so that no step waits for that."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.driver import RETRYABLE, WATCH_SECONDS, Options
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb


async def compile_when_reachable(
    client: AsyncClient, grammar: pb.Grammar, options: Options, require_open: Callable[[], object]
) -> pb.Grammar:
    """Sits out a restart of the daemon for as long as a queued request would."""
    pause, down_for, unreachable_for = RETRY_SECONDS, 0.0, 0.0
    while True:
        started = time.monotonic()
        try:
            return await client.compile_grammar(grammar)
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
