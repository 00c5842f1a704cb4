"""One daemon's scheduler, which its gateways share. It holds the leases while any is there."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stepring import AsyncClient
from stepring.gateway.instance import Instance
from stepring.gateway.pipe import FLUSH_TIMEOUT, Pipe
from stepring.gateway.session import Session


class Host:
    _instance: Instance
    _scheduling: asyncio.Task[None]  # its `run`

    def __init__(self, client: AsyncClient, name: str) -> None:
        """`name` is what the daemon calls the leases' holder."""
        self._client = client
        self._name = name
        self._sessions: set[Session] = set()
        self._coming_or_going = asyncio.Lock()
        self._is_closed = False

    async def serve(self, gateway: Pipe) -> None:
        """Until the gateway or the daemon has gone, or `close`."""
        if self._is_closed:
            return
        async with self._session(gateway) as session, asyncio.TaskGroup() as group:
            serving = group.create_task(session.serve())
            await asyncio.wait([serving, self._scheduling], return_when=asyncio.FIRST_COMPLETED)
            if not serving.done():
                with suppress(TimeoutError):  # the last tokens of a drain
                    await asyncio.wait_for(session.report(), FLUSH_TIMEOUT)
                serving.cancel()

    def close(self) -> None:
        self._is_closed = True
        if self._sessions:
            self._stop_scheduling()

    @asynccontextmanager
    async def _session(self, gateway: Pipe) -> AsyncIterator[Session]:
        async with self._coming_or_going:
            if not self._sessions:
                self._instance = Instance(self._client, self._name)
                self._scheduling = asyncio.create_task(self._instance.run())
            self._sessions.add(session := Session(gateway, self._instance, self._sessions))
        try:
            yield session
        finally:
            async with self._coming_or_going:
                self._sessions.remove(session)
                if not self._sessions:
                    self._stop_scheduling()
                    await asyncio.wait([self._scheduling])
                    if not self._scheduling.cancelled():
                        self._scheduling.result()

    def _stop_scheduling(self) -> None:
        if not self._scheduling.cancelling():  # a second time would cut its farewell short
            self._scheduling.cancel()
