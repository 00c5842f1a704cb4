"""The daemon's state. Health, status, systemd and the step stream all read it from here."""

import asyncio
from collections.abc import AsyncIterator

from executor.errors import Fault
from executor.logs import log
from stepring.v1.executor_pb2 import (
    STATE_DRAINING,
    STATE_FAILED,
    STATE_READY,
    STATE_RECOVERING,
    STATE_STARTING,
    State,
)

MOVES = {
    STATE_STARTING: {STATE_STARTING, STATE_READY, STATE_DRAINING, STATE_FAILED},
    STATE_READY: {STATE_RECOVERING, STATE_DRAINING, STATE_FAILED},
    STATE_RECOVERING: {STATE_READY, STATE_DRAINING, STATE_FAILED},
    STATE_DRAINING: {STATE_FAILED},
    STATE_FAILED: set(),
}


class Lifecycle:
    def __init__(self) -> None:
        self.state = STATE_STARTING
        self.detail = ""
        self.exit_code = 0
        self.over = asyncio.Event()  # failed, or done draining: streams must end now
        self._changed = asyncio.Event()

    def __str__(self) -> str:
        name = State.Name(self.state).removeprefix("STATE_").lower()
        return f"{name}: {self.detail}" if self.detail else name

    def move(self, state: State.ValueType, detail: str = "") -> bool:
        """Does nothing if the state cannot follow this one, as when a recovery ends in a drain."""
        if state not in MOVES[self.state]:
            return False
        self.state, self.detail = state, detail
        {STATE_RECOVERING: log.warning, STATE_FAILED: log.error}.get(state, log.info)(str(self))
        self._changed.set()
        self._changed = asyncio.Event()
        return True

    def fail(self, fault: Fault) -> None:
        if not self.over.is_set():
            self.exit_code = fault.exit_code
            self.move(STATE_FAILED, str(fault))
            self.over.set()

    async def changes(self) -> AsyncIterator[State.ValueType]:
        """The state now, and again whenever it or its detail has changed."""
        while True:
            changed = self._changed
            yield self.state
            await changed.wait()

    async def stopping(self) -> None:
        while self.state not in (STATE_DRAINING, STATE_FAILED):
            await self._changed.wait()
