"""A ring that carries one lane's calls to a mesh's workers on this node."""

import asyncio
from contextlib import suppress

from shm import AsyncWriter, PeerGone, Ring

# Calls have their own deadlines, and a reader that misses one is killed and evicted.
SEND_TIMEOUT = 1e7
# More than a lane can have pending, since calls that have been failed may still wait here.
MAX_QUEUED = 2048


class RingWriter:
    def __init__(self, ring: Ring, readers: int) -> None:
        self.ring = ring
        self._writer = AsyncWriter(ring)
        self._calls: asyncio.Queue[bytes] = asyncio.Queue(MAX_QUEUED)
        self._is_sending = False
        for reader in range(readers):
            ring.evict(reader)

    def post(self, call: bytes) -> None:
        if not self._is_sending and self._calls.empty() and self._writer.send_now(call):
            return
        # Only behind a reader that is stuck, and then the call fails by its deadline.
        with suppress(asyncio.QueueFull):
            self._calls.put_nowait(call)

    async def admit(self, reader: int) -> None:
        """A new worker must see none of the calls that were posted before it."""
        await self._calls.join()
        self._writer.readmit(reader)

    async def run(self) -> None:
        """Sends the calls for which the ring had no room."""
        while True:
            call = await self._calls.get()
            self._is_sending = True
            await self._send(call)
            self._is_sending = False
            self._calls.task_done()

    async def _send(self, call: bytes) -> None:
        while True:
            try:
                return await self._writer.send(call, SEND_TIMEOUT)
            except PeerGone as gone:
                self.ring.evict(gone.reader or 0)
