"""A request's outputs that its caller has yet to read."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from stepring.errors import StepringError
from stepring.scheduler.request import Output

# Behind this many, outputs are joined: they then take less memory, and less work to catch up on.
UNJOINED_OUTPUTS = 8
JOINED_TOKENS = 16


class OutputQueue:
    """No more can come than the model's limit, so a slow reader holds up no one else."""

    def __init__(self, wake: Callable[[asyncio.Future[None]], None] | None = None) -> None:
        """`wake` resolves a waiting reader's future, if that is not to happen at once."""
        self._wake = wake or (lambda reader: reader.set_result(None))
        self._loop: asyncio.AbstractEventLoop | None = None
        self._items: deque[Output | StepringError] = deque()
        self._reader: asyncio.Future[None] | None = None

    def put(self, item: Output | StepringError) -> None:
        last = self._items[-1] if len(self._items) > UNJOINED_OUTPUTS else None
        if (
            isinstance(last, Output)
            and isinstance(item, Output)
            and len(last.token_ids) < JOINED_TOKENS
        ):
            token_ids, logprobs = last.token_ids + item.token_ids, last.logprobs + item.logprobs
            self._items[-1] = replace(item, token_ids=token_ids, logprobs=logprobs)
            return
        self._items.append(item)
        reader, self._reader = self._reader, None
        if reader and not reader.done():
            self._wake(reader)

    async def get(self) -> Output | StepringError:
        if not self._items:
            self._loop = self._loop or asyncio.get_running_loop()  # which asks for the pid
            self._reader = self._loop.create_future()
            await self._reader
        return self._items.popleft()
