"""Has a request's images prepared shortly before its turn, so that no step waits for that."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import grpc

from stepring._shared.image_limits import FIELD, past_limits
from stepring.async_client import AsyncClient
from stepring.errors import StepringError
from stepring.scheduler.driver import Driver, Options
from stepring.scheduler.outages import when_reachable
from stepring.scheduler.request import PromptImage, length_limit
from stepring.v1 import executor_pb2 as pb

CALLS_PER_GROUP = 4
# A worker that dies meanwhile may have died of these very images.
MAX_FAULTS = 3


@dataclass
class Prompt:
    token_ids: Sequence[int]
    images: tuple[PromptImage, ...] = ()
    driver: Driver | None = None  # whose workers have them
    cached_bytes: int = 0


class ImageQueue:
    """Workers keep only so many images. So a long queue of requests waits here, and not behind."""

    def __init__(
        self, client: AsyncClient, options: Options, groups: int, choose: Callable[[], Driver]
    ) -> None:
        self.waiting = 0
        self._client, self._options, self._groups, self._choose = client, options, groups, choose
        self._calls = asyncio.Semaphore(CALLS_PER_GROUP * groups)
        self._cached_bytes = 0  # of the prompts that are prepared and not yet computed
        self._released = asyncio.Event()

    async def prepare(
        self, token_ids: Sequence[int], files: Sequence[bytes], *, sit_out_outages: bool
    ) -> Prompt:
        """Give the result to `release` once its prompt has been computed, or never will be."""
        if not files:
            return Prompt(token_ids)
        info = self._choose().planner.info
        if why := past_limits(files, info.limits.max_images, info.no_images):
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, f"{FIELD}: {why}", FIELD)
        length_limit(token_ids, pb.Sampling(max_tokens=1), info)
        self.waiting += 1
        try:
            async with self._calls:
                digests = await asyncio.to_thread(_digests, files)
                while self._cached_bytes > self._groups * info.limits.image_cache_bytes // 2:
                    self._released.clear()
                    await self._released.wait()
                ask = self._ask_patiently if sit_out_outages else self._ask
                driver, reply = await ask(token_ids, files)
        finally:
            self.waiting -= 1
        self._cached_bytes += reply.cached_bytes
        parts = zip(files, digests, reply.images, strict=True)
        images = tuple(
            PromptImage(file, digest, it.offset, it.length) for file, digest, it in parts
        )
        return Prompt(reply.token_ids[:], images, driver, reply.cached_bytes)

    def release(self, prompt: Prompt) -> None:
        if prompt.cached_bytes:
            self._cached_bytes -= prompt.cached_bytes
            prompt.cached_bytes = 0
            self._released.set()

    async def _ask(
        self, token_ids: Sequence[int], files: Sequence[bytes]
    ) -> tuple[Driver, pb.PrepareImagesResponse]:
        driver = self._choose()
        driver.expected += 1
        try:
            return driver, await self._client.prepare_images(token_ids, files, driver.dp_group)
        finally:
            driver.expected -= 1

    async def _ask_patiently(
        self, token_ids: Sequence[int], files: Sequence[bytes]
    ) -> tuple[Driver, pb.PrepareImagesResponse]:
        call, faults = partial(self._ask, token_ids, files), 0
        while True:
            try:
                return await when_reachable(call, self._client, self._options, self._choose)
            except StepringError as error:
                if error.code != grpc.StatusCode.ABORTED or (faults := faults + 1) == MAX_FAULTS:
                    raise


def _digests(files: Sequence[bytes]) -> list[bytes]:
    return [hashlib.sha256(file).digest() for file in files]
