"""Tells a DP group's ranks which blocks pulls are writing, and what they have written.

A pull ends on each rank at another time, and all ranks must give one verdict on a step. So they
hear of it from here, along with the scheduler's next request.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from executor.dispatch.lane import CallError
from stepring.v1.executor_pb2 import CODE_FAILED_PRECONDITION
from stepring.v1.worker_pb2 import PullNews, Reply


class PulledBlocks:
    """Of one epoch."""

    def __init__(self) -> None:
        self._pulling: set[int] = set()
        self._untold: dict[int, int] = {}  # the tokens that each block has now
        self._told: dict[asyncio.Future[Reply], PullNews] = {}  # with requests that may fail

    @contextmanager
    def writing(self, block_ids: Sequence[int], tokens: int, block_size: int) -> Iterator[None]:
        """The blocks hold the tokens if it ends without an error, and nothing otherwise."""
        if taken := self._pulling.intersection(block_ids):
            message = f"block_ids: another pull is writing block {min(taken)}"
            raise CallError(CODE_FAILED_PRECONDITION, message, field="block_ids")
        self.void(block_ids)
        self._pulling.update(block_ids)
        try:
            yield
        finally:
            self._pulling.difference_update(block_ids)
            self.void(block_ids)
        for index, block_id in enumerate(block_ids):
            self._untold[block_id] = min(block_size, tokens - index * block_size)

    def void(self, block_ids: Sequence[int]) -> None:
        self._untold.update(dict.fromkeys(block_ids, 0))

    def take_news(self) -> PullNews | None:
        if not self._untold:
            return None
        untold, self._untold = self._untold, {}
        ended = [block_id for block_id in untold if block_id not in self._pulling]
        tokens = [untold[block_id] for block_id in ended]
        return PullNews(begun=self._pulling.intersection(untold), ended=ended, tokens=tokens)

    def on_sent(self, news: PullNews, answer: asyncio.Future[Reply]) -> None:
        self._told = {**self._unheard(), answer: news}

    def unconfirmed(self) -> set[int]:
        """The blocks whose counts on some rank may be from before a pull wrote them."""
        told = (id_ for news in self._unheard().values() for id_ in (*news.begun, *news.ended))
        return {*self._pulling, *self._untold, *told}

    def _unheard(self) -> dict[asyncio.Future[Reply], PullNews]:
        return {
            answer: news
            for answer, news in self._told.items()
            if not answer.done() or answer.cancelled() or answer.exception()
        }
