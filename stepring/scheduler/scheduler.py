"""Spreads requests over a daemon's DP groups, and gives each caller its tokens as they come."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Self

import grpc

from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.block_pool import hash_blocks, hash_root
from stepring.scheduler.driver import Driver, Options
from stepring.scheduler.handover import HandoverPlanner
from stepring.scheduler.images import ImageQueue, Prompt
from stepring.scheduler.outages import when_reachable
from stepring.scheduler.output_queue import OutputQueue
from stepring.scheduler.planner import Counters
from stepring.scheduler.prefill import asked, export
from stepring.scheduler.request import Handover, Output, length_limit
from stepring.scheduler.usage import Usage
from stepring.timeouts import STEP_TIMEOUT
from stepring.v1 import executor_pb2 as pb

CLOSE_TIMEOUT = 1.0


class Scheduler:
    """Holds a daemon's leases inside `async with`, and batches all `generate` calls together.

    `dp_groups` are the groups to use; by default all. Each keeps `depth` steps in flight, of up to
    `max_step_tokens` (by default the daemon's limit). While no prompt is waiting, a step decodes
    `iterations` tokens, or as many more as fit in `stream_interval` seconds. More than
    `max_requests` at once are refused. `depth` is 2 by default, and 3 while a daemon that overlaps
    its passes takes under 20 ms for a step. With `speculate` it takes the daemon's drafts.

    After a fault, or a restart of the daemon, requests go on with the same tokens, from their KV if
    that was kept. They fail when the daemon has been out of reach for `reconnect_timeout` seconds,
    or not ready for `recovery_timeout`. One that is running at `max_strikes` faults in a row fails
    alone. In a weights update, those that have begun finish first, and the others wait.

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
        speculate: bool = True,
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
            speculate=speculate,
            max_strikes=max_strikes,
            ids=itertools.count(1),
        )
        self._drivers: list[Driver] = []
        self._compiling = 0
        self._images = ImageQueue(client, self._options, 1, self._best_driver)

    async def __aenter__(self) -> Self:
        self.info = info = await self._client.info()
        self._drivers = [
            Driver(self._client, group, self._make_planner(info), self._options, self._on_lease)
            for group in dict.fromkeys(self._dp_groups or range(info.dp_groups))
        ]
        self._images = ImageQueue(
            self._client, self._options, len(self._drivers), self._best_driver
        )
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
        """Also during a weights update, when requests wait."""
        return any(driver.takes_requests for driver in self._drivers)

    @property
    def has_failed(self) -> bool:
        """For good, so that only another scheduler can go on."""
        return all(driver.failure for driver in self._drivers)

    @property
    def is_updating(self) -> bool:
        """New requests would wait for new weights."""
        return any(driver.awaits_weights for driver in self._drivers)

    @property
    def load(self) -> int:
        """Requests that are running or waiting."""
        return (
            self._compiling
            + self._images.waiting
            + sum(len(driver.planner) for driver in self._drivers)
        )

    def measure(self, usage: Usage) -> None:
        """Brings `running` and `kv_usage` up to date, in a `usage` that requests were given."""
        planners = [driver.planner for driver in self._drivers]
        usage.running = sum(each.usage is usage for one in planners for each in one.running)
        pools = [planner.kv_cache.device for planner in planners]
        usage.kv_usage = 1 - sum(each.num_free for each in pools) / sum(each.size for each in pools)

    def cached_tokens(
        self, prompt: Sequence[int], lora: str | None = None, cache_salt: str = ""
    ) -> int:
        """How many leading tokens the prefix cache of the best DP group holds."""
        digest = next((each.digest for each in self.info.adapters if each.name == lora), lora or "")
        root = hash_root(digest, cache_salt)
        return max((_cached(driver, prompt, root) for driver in self._drivers), default=0)

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
        lora: str | None = None,
        cache_salt: str = "",
        images: Sequence[bytes] = (),
        generated: Sequence[int] = (),
        weights_fingerprint: str = "",
        handover: Handover | None = None,
        prefill: "Scheduler | None" = None,
        usage: Usage | None = None,
    ) -> AsyncGenerator[Output, None]:
        """Yields the output as it comes. Closing the generator aborts the request.

        `lora` names a loaded adapter. Only requests with the same `cache_salt` share prefixes.

        `images` are files. The prompt has a placeholder for each, as a chat template writes it.

        `generated` is output that the caller has already, to go on from. With a
        `weights_fingerprint`, such as that output's, it fails rather than run on other weights.

        On a decode instance, the prompt's KV is pulled from a `handover`, or from one that the
        scheduler `prefill` is asked for. If that fails, the prompt is computed here.
        """
        adapter = await self._adapter(lora)
        options = self._complete_options(sampling, ignore_eos)
        if images:
            self._least_busy()  # raises if there is no room for the request
        whole = await self._images.prepare(prompt, images, sit_out_outages=True)
        digest, request_id, image_tokens = b"", 0, len(whole.token_ids) - len(prompt)
        try:
            # A wrong request must cost no prefill or compilation, and count as no fallback.
            if prefill or handover or options.HasField("grammar"):
                length_limit(whole.token_ids, options, self._least_busy().planner.info)
                digest = asked(whole, options, cache_salt) if prefill or handover else b""
                await self._compile(options)
            if prefill and not generated:
                handover = await prefill.prefill(
                    prompt,
                    sampling,
                    ignore_eos=ignore_eos,
                    lora=lora,
                    cache_salt=cache_salt,
                    images=images,
                )
            chosen = self._driver_for(whole)
            outputs = OutputQueue()
            request_id = chosen.add(
                whole.token_ids,
                options,
                outputs.put,
                generated,
                adapter=adapter,
                images=whole.images,
                cache_salt=cache_salt,
                weights_fingerprint=weights_fingerprint,
                is_pinned=bool(weights_fingerprint),
                usage=usage,
                handover=None if generated else _usable(handover, digest, chosen.planner),
            )
            while isinstance(output := await outputs.get(), Output):
                if prefill and handover:  # at once, in case it was not pulled
                    prefill.release(handover)
                    handover = None
                if images:
                    self._images.release(whole)
                    output.image_tokens, image_tokens = image_tokens, 0
                yield output
                if output.finish_reason:
                    return
            raise output
        finally:
            self._abort(request_id)
            self._images.release(whole)
            if prefill and handover:
                prefill.release(handover)

    async def prefill(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling | None = None,
        *,
        ignore_eos: bool = False,
        lora: str | None = None,
        cache_salt: str = "",
        images: Sequence[bytes] = (),
        usage: Usage | None = None,
    ) -> Handover:
        """Computes the prompt and the first token on a prefill instance, and exports the KV.

        Give the result to the decode side's `generate`, and afterwards to `release`. It raises only
        for a request that is wrong in itself, and otherwise sets `Handover.failure`.
        """
        options = self._complete_options(sampling, ignore_eos)
        options.max_tokens = 1
        try:
            return await self._export(prompt, images, options, lora, cache_salt, usage)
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

    def _on_lease(self, info: pb.Info) -> None:
        self.info = info

    async def _export(
        self,
        prompt: Sequence[int],
        images: Sequence[bytes],
        options: pb.Sampling,
        lora: str | None,
        cache_salt: str,
        usage: Usage | None,
    ) -> Handover:
        if not (driver := self._least_busy()).is_up:
            raise StepringError(grpc.StatusCode.UNAVAILABLE, f"{self._client.address} is down")
        length_limit(prompt, options, driver.planner.info)
        adapter = await self._adapter(lora)
        whole = await self._images.prepare(prompt, images, sit_out_outages=False)
        try:
            digest = asked(whole, options, cache_salt)
            if options.HasField("grammar"):
                options.grammar.CopyFrom(await self._client.compile_grammar(options.grammar))
            handover = await export(
                self._driver_for(whole),
                self._abort,
                whole.token_ids,
                options,
                adapter=adapter,
                cache_salt=cache_salt,
                images=whole.images,
                usage=usage,
            )
        finally:
            self._images.release(whole)
        return replace(handover, peer=self._peer, asked=digest)

    async def _compile(self, options: pb.Sampling) -> None:
        if options.HasField("grammar"):
            self._compiling += 1
            try:
                call = partial(self._client.compile_grammar, options.grammar)
                compiled = await when_reachable(
                    call, self._client, self._options, self._best_driver
                )
            finally:
                self._compiling -= 1
            options.grammar.CopyFrom(compiled)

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

    def _complete_options(self, sampling: pb.Sampling | None, ignore_eos: bool) -> pb.Sampling:
        # The workers end a grammar there in any case, and both must agree on where a request ends.
        stops = not ignore_eos or (sampling and sampling.HasField("grammar"))
        options = pb.Sampling(stop_token_ids=self.info.model.eos_token_ids if stops else ())
        options.MergeFrom(sampling or pb.Sampling())
        # The workers cannot tell, since both are lowered for a prefill or to the model's limit.
        if 0 < options.max_tokens < options.min_tokens:
            field = "sampling.min_tokens"
            message = f"{field}: {options.min_tokens} is more than max_tokens, {options.max_tokens}"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, field)
        return options

    def _abort(self, request_id: int) -> None:
        for driver in self._drivers:  # it may have moved
            driver.abort(request_id)

    def _driver_for(self, prompt: Prompt) -> Driver:
        best, prepared = self._least_busy(), prompt.driver
        return prepared if prepared and prepared.takes_requests and not prepared.failure else best

    def _least_busy(self) -> Driver:
        if self.load >= self._max_requests:
            message = f"{self._max_requests} requests are running or waiting, which is the limit"
            raise StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        return self._best_driver()

    def _best_driver(self) -> Driver:
        if not self._drivers:
            message = "enter the scheduler with `async with`"
            raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)
        driver = min(
            self._drivers,
            key=lambda d: (bool(d.failure), not d.takes_requests, len(d.planner) + d.expected),
        )
        if driver.failure:
            raise StepringError(driver.failure.code, str(driver.failure))
        return driver


def _cached(driver: Driver, prompt: Sequence[int], root: bytes) -> int:
    size = driver.planner.info.kv.block_size
    return size * driver.planner.kv_cache.device.count_cached(hash_blocks(root, prompt[:-1], size))


def _usable(handover: Handover | None, digest: bytes, planner: HandoverPlanner) -> Handover | None:
    if handover and handover.failure:
        planner.fall_back(handover.failure)
        return None
    if handover and handover.asked != digest:
        message = "the handover was made for another prompt, or with other sampling options"
        raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, "handover")
    return handover
