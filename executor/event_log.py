"""Recent events, which any number of readers follow at their own pace."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Change:
    """Wakes those who wait now. Unlike an Event, it does not stay set."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()


class EventLog(Generic[Item]):
    """A reader that falls more than `kept` events behind misses the oldest."""

    def __init__(self, kept: int) -> None:
        self.recent: deque[Item] = deque(maxlen=kept)
        self.count = 0
        self._is_closed = False
        self._change = Change()

    def append(self, *items: Item) -> None:
        self.recent += items
        self.count += len(items)
        self._change.notify()

    def close(self) -> None:
        """Its readers end at once, whatever they have not read."""
        self._is_closed = True
        self._change.notify()

    async def follow(self, seen: int = 0) -> AsyncIterator[Item]:
        """All that comes after the first `seen` events."""
        while not self._is_closed:
            if behind := min(self.count - seen, len(self.recent)):
                seen = self.count - behind + 1
                yield self.recent[-behind]
            else:
                await self._change.wait()
