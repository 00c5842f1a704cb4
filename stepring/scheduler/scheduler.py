"""Spreads requests over a daemon's DP groups, and gives each caller its tokens as they come."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from typing import Self, cast

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.block_pool import hash_block, hash_blocks
from stepring.scheduler.driver import Driver, Options
from stepring.scheduler.handover import HandoverPlanner
from stepring.scheduler.output_queue import OutputQueue
from stepring.scheduler.planner import Counters
from stepring.scheduler.request import Handover, Output, length_limit
from stepring.timeouts import STEP_TIMEOUT
from stepring.v1 import executor_pb2 as pb

CLOSE_TIMEOUT = 1.0


class Scheduler:
    """Holds a daemon's leases inside `async with`, and batches all `generate` calls together.

    `dp_groups` are the groups to use; by default all. Each keeps `depth` steps in flight, of up to
    `max_step_tokens` (by default the daemon's limit). While no prompt is waiting, a step decodes
    `iterations` tokens, or as many more as fit in `stream_interval` seconds. More than
    `max_requests` at once are refused. `depth` is 2 by default, and 3 while a daemon that overlaps
    its passes takes under 20 ms for a step.

    After a fault, or a restart of the daemon, requests are recomputed and go on with the same
    tokens. They fail when the daemon has been out of reach for `reconnect_timeout` seconds, or not
    ready for `recovery_timeout`. One that is running at `max_strikes` faults in a row fails alone.

    `advertise` is where decode daemons reach this prefill daemon; by default where the client does.
    """

    info: pb.Info

    def __init__(
        self,
        client: AsyncClient,
        *,
        name: str = "stepring.Scheduler",
        dp_groups: Sequence[int] | None = None,
        depth: int | None = None,
        max_step_tokens: int | None = None,
        iterations: int = 1,
        stream_interval: float = 0,
        prefix_caching: bool = True,
        max_requests: int = 4096,
        step_timeout: float = STEP_TIMEOUT,
        reconnect_timeout: float = 30,
        recovery_timeout: float = 600,
        max_strikes: int = 4,
        advertise: str | None = None,
    ) -> None:
        least = min(iterations, max_step_tokens or 1, max_requests, max_strikes)
        if least < 1 or (depth is not None and depth < 1):
            raise ValueError(
                "depth, max_step_tokens, iterations, max_requests and max_strikes start at 1"
            )
        self._client = client
        self._peer = advertise or client.address
        self._dp_groups = dp_groups
        self._max_requests = max_requests
        self._options = Options(name, depth, step_timeout, reconnect_timeout, recovery_timeout)
        self._make_planner = partial(
            HandoverPlanner,
            max_step_tokens=max_step_tokens,
            iterations=iterations,
            stream_interval=stream_interval,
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
                await driver.attempted.wait()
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

    @property
    def is_up(self) -> bool:
        return any(driver.is_up and not driver.failure for driver in self._drivers)

    @property
    def load(self) -> int:
        """Requests that are running or waiting."""
        return sum(len(driver.planner) for driver in self._drivers)

    def cached_tokens(self, prompt: Sequence[int], lora: str | None = None) -> int:
        """How many leading tokens the prefix cache of the best DP group holds."""
        salt = next((each.digest for each in self.info.adapters if each.name == lora), lora or "")
        return max((_cached(driver, prompt, salt) for driver in self._drivers), default=0)

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
        lora: str | None = None,
        generated: Sequence[int] = (),
        handover: Handover | None = None,
        prefill: "Scheduler | None" = None,
    ) -> AsyncGenerator[Output, None]:
        """Yields the output as it comes. Closing the generator aborts the request.

        `lora` names a loaded adapter. `generated` is output that the caller has already, to go on
        from. On a decode instance, the prompt's KV is pulled from a `handover`, or from one that
        the scheduler `prefill` is asked for. If that fails, the prompt is computed here.
        """
        adapter = await self._adapter(lora)
        options = self._with_eos(sampling, ignore_eos)
        if prefill or handover:  # a wrong request must cost no prefill, and count as no fallback
            length_limit(prompt, options, self._least_busy().planner.info)
        request_id = 0
        try:
            if prefill and not generated:
                handover = await prefill.prefill(prompt, sampling, ignore_eos=ignore_eos, lora=lora)
            chosen = self._least_busy()
            outputs = OutputQueue()
            source = None if generated else _usable(handover, prompt, options, chosen.planner)
            request_id = chosen.add(
                prompt, options, outputs.put, generated, adapter=adapter, handover=source
            )
            while isinstance(output := await outputs.get(), Output):
                if prefill and handover:  # at once, in case it was not pulled
                    prefill.release(handover)
                    handover = None
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            self._abort(request_id)
            if prefill and handover:
                prefill.release(handover)

    async def prefill(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
        lora: str | None = None,
    ) -> Handover:
        """Computes the prompt and the first token on a prefill instance, and exports the KV.

        Give the result to the decode side's `generate`, and afterwards to `release`. It raises only
        for a request that is wrong in itself, and otherwise sets `Handover.failure`.
        """
        options = self._with_eos(sampling, ignore_eos)
        options.max_tokens = 1
        try:
            return await self._export(prompt, options, lora)
        except StepringError as error:
            # A prompt that is too long here may still fit on the decode side.
            if error.code == grpc.StatusCode.INVALID_ARGUMENT and error.field != "token_ids":
                raise
            return Handover(failure=f"prefill failed: {error}")

    def release(self, handover: Handover) -> None:
        """Frees its blocks, unless they have been pulled or freed already."""
        for driver in self._drivers:
            lease = driver.planner.leases.get(handover.request_id)
            if lease and lease.handle == handover.handle:
                driver.abort(handover.request_id)

    async def _export(
        self, prompt: Sequence[int], options: pb.Sampling, lora: str | None
    ) -> Handover:
        if not self._least_busy().is_up:
            raise StepringError(grpc.StatusCode.UNAVAILABLE, f"{self._client.address} is down")
        adapter = await self._adapter(lora)
        events: asyncio.Queue[Output | str | StepringError] = asyncio.Queue(
            self.info.model.max_model_len
        )
        request_id = self._least_busy().add(
            prompt, options, events.put_nowait, adapter=adapter, on_export=events.put_nowait
        )
        try:
            if not isinstance(first := await events.get(), Output):
                raise cast(StepringError, first)
            if not isinstance(handle := await events.get(), str):
                raise cast(StepringError, handle)
        except BaseException:
            self._abort(request_id)
            raise
        return Handover(
            None,
            self._peer,
            handle,
            first.token_ids,
            first.logprobs,
            _asked(prompt, options),
            request_id,
        )

    async def _adapter(self, name: str | None) -> pb.Adapter | None:
        """Asks the daemon each time, since other weights may have been loaded under the name."""
        if name is None:
            return None
        with suppress(StepringError):  # the workers check the digest that was seen last
            self.info = await self._client.info()
        for adapter in self.info.adapters:
            if adapter.name == name:
                return adapter
        message = f"no adapter named {name!r} is loaded; load it with `stepring lora load`"
        raise StepringError(grpc.StatusCode.NOT_FOUND, message, "adapter")

    def _with_eos(self, sampling: pb.Sampling | None, ignore_eos: bool) -> pb.Sampling:
        options = pb.Sampling(stop_token_ids=() if ignore_eos else self.info.model.eos_token_ids)
        options.MergeFrom(sampling or pb.Sampling())
        return options

    def _abort(self, request_id: int) -> None:
        for driver in self._drivers:  # it may have moved
            driver.abort(request_id)

    def _least_busy(self) -> Driver:
        if not self._drivers:
            message = "enter the scheduler with `async with`"
            raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)
        if self.load >= self._max_requests:
            message = f"{self._max_requests} requests are running or waiting, which is the limit"
            raise StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        driver = min(self._drivers, key=lambda d: (bool(d.failure), not d.is_up, len(d.planner)))
        if driver.failure:
            raise StepringError(driver.failure.code, str(driver.failure))
        return driver


def _cached(driver: Driver, prompt: Sequence[int], salt: str) -> int:
    size = driver.planner.info.kv.block_size
    hashes = hash_blocks(salt.encode(), prompt[:-1], size)
    return size * driver.planner.kv_cache.device.count_cached(hashes)


def _asked(prompt: Sequence[int], sampling: pb.Sampling) -> bytes:
    """All that decides the first token."""
    drawing = pb.Sampling()
    drawing.CopyFrom(sampling)
    drawing.ClearField("max_tokens")
    drawing.ClearField("stop_token_ids")
    return hash_block(drawing.SerializeToString(), prompt)


def _usable(
    handover: Handover | None,
    prompt: Sequence[int],
    sampling: pb.Sampling,
    planner: HandoverPlanner,
) -> Handover | None:
    if handover and handover.failure:
        planner.fall_back(handover.failure)
        return None
    if handover and handover.asked != _asked(prompt, sampling):
        message = "the handover was made for another prompt, or with other sampling options"
        raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, "handover")
    return handover
