"""Spreads requests over a daemon's DP groups, and gives each caller its tokens as they come."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from dataclasses import astuple
from functools import partial
from typing import Self

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.ledger import STEP_TIMEOUT
from stepring.scheduler.driver import Driver, Options
from stepring.scheduler.planner import Counters, Planner
from stepring.scheduler.request import Output
from stepring.v1 import executor_pb2 as pb

CLOSE_TIMEOUT = 1.0


class Scheduler:
    """Holds a daemon's leases inside `async with`, and batches all `generate` calls together.

    `dp_groups` are the groups to use; by default all. Each keeps `depth` steps in flight, of up to
    `max_step_tokens` (by default the daemon's limit). While no prompt is waiting, a step decodes
    `iterations` tokens. More than `max_requests` at once are refused.

    After a fault, or a restart of the daemon, requests are recomputed and go on with the same
    tokens. They fail when the daemon has been out of reach for `reconnect_timeout` seconds, or not
    ready for `recovery_timeout`. One that is running at `max_strikes` faults in a row fails alone.
    """

    info: pb.Info

    def __init__(
        self,
        client: AsyncClient,
        *,
        name: str = "stepring.Scheduler",
        dp_groups: Sequence[int] | None = None,
        depth: int = 2,
        max_step_tokens: int | None = None,
        iterations: int = 1,
        prefix_caching: bool = True,
        max_requests: int = 4096,
        step_timeout: float = STEP_TIMEOUT,
        reconnect_timeout: float = 30,
        recovery_timeout: float = 600,
        max_strikes: int = 4,
    ) -> None:
        if min(depth, iterations, max_step_tokens or 1, max_requests, max_strikes) < 1:
            raise ValueError(
                "depth, max_step_tokens, iterations, max_requests and max_strikes start at 1"
            )
        self._client = client
        self._dp_groups = dp_groups
        self._max_requests = max_requests
        self._options = Options(name, depth, step_timeout, reconnect_timeout, recovery_timeout)
        self._make_planner = partial(
            Planner,
            max_step_tokens=max_step_tokens,
            iterations=iterations,
            prefix_caching=prefix_caching,
            max_strikes=max_strikes,
            ids=itertools.count(1),
        )
        self._drivers: list[Driver] = []

    async def __aenter__(self) -> Self:
        self.info = info = await self._client.info()
        self._drivers = [
            Driver(self._client, group, self._make_planner(info), self._options)
            for group in dict.fromkeys(self._dp_groups or range(info.dp_groups))
        ]
        for driver in self._drivers:
            driver.peers = self._drivers
            if info.parallel.ep * info.parallel.etp > 1:
                driver.partners = self._drivers
        self._tasks = [asyncio.create_task(driver.run()) for driver in self._drivers]
        try:
            for driver in self._drivers:
                await driver.has_tried.wait()
                if driver.failure:
                    raise driver.failure
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for driver in self._drivers:
            driver.stop(StepringError(grpc.StatusCode.UNAVAILABLE, "the scheduler was closed"))
        # Ending a stream cleanly frees its lease before this returns, but a long step that nobody
        # wants any more is not worth waiting for.
        await asyncio.wait(self._tasks, timeout=CLOSE_TIMEOUT)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    @property
    def counters(self) -> Counters:
        """Summed over the DP groups."""
        by_group = (astuple(driver.planner.counters) for driver in self._drivers)
        return Counters(*map(sum, zip(*by_group, strict=True)))

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
    ) -> AsyncGenerator[Output, None]:
        """Yields the output as it comes. Closing the generator aborts the request."""
        chosen = self._least_busy()
        options = pb.Sampling(stop_token_ids=() if ignore_eos else self.info.model.eos_token_ids)
        options.MergeFrom(sampling or pb.Sampling())

        # No more can come than the model's limit, so a slow reader holds up no one else.
        outputs: asyncio.Queue[Output | StepringError] = asyncio.Queue(
            self.info.model.max_model_len
        )
        request_id = chosen.add(prompt, options, outputs.put_nowait)
        try:
            while isinstance(output := await outputs.get(), Output):
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            for driver in self._drivers:  # it may have moved
                driver.abort(request_id)

    def _least_busy(self) -> Driver:
        if not self._drivers:
            message = "enter the scheduler with `async with`"
            raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)
        if sum(len(driver.planner) for driver in self._drivers) >= self._max_requests:
            message = f"{self._max_requests} requests are running or waiting, which is the limit"
            raise StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        driver = min(self._drivers, key=lambda d: (bool(d.failure), not d.is_up, len(d.planner)))
        if driver.failure:
            raise StepringError(driver.failure.code, str(driver.failure))
        return driver
