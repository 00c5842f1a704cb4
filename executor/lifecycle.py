"""The daemon's state. Health, status, events, systemd and the step stream all read it from here."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

from executor.errors import Fault
from executor.event_log import EventLog
from executor.logs import log
from stepring.v1.executor_pb2 import (
    STATE_DRAINING,
    STATE_FAILED,
    STATE_PAUSED,
    STATE_READY,
    STATE_RECOVERING,
    STATE_STARTING,
    Event,
    State,
)

_SERVING = {STATE_READY, STATE_RECOVERING, STATE_PAUSED}
_STOPPING = {STATE_DRAINING, STATE_FAILED}
MOVES = {
    STATE_STARTING: {STATE_STARTING, STATE_READY} | _STOPPING,
    STATE_READY: _SERVING | _STOPPING,
    STATE_RECOVERING: _SERVING | _STOPPING,
    STATE_PAUSED: _SERVING | _STOPPING,
    STATE_DRAINING: {STATE_FAILED},
    STATE_FAILED: set(),
}
KEPT_EVENTS = 256


def describe(event: Event) -> str:
    name = State.Name(event.state).removeprefix("STATE_").lower()
    return f"{name}: {event.detail}" if event.detail else name


class Lifecycle:
    def __init__(self) -> None:
        self.now = Event(state=STATE_STARTING, time=time.time())
        self.exit_code = 0
        self.over = asyncio.Event()  # failed, or done draining: streams must end now
        self._events: EventLog[Event] = EventLog(KEPT_EVENTS)
        self._events.append(self.now)

    def __str__(self) -> str:
        return describe(self.now)

    @property
    def state(self) -> State.ValueType:
        return self.now.state

    @property
    def is_stopping(self) -> bool:
        return self.state in _STOPPING

    def move(
        self, state: State.ValueType, detail: str = "", recovering_groups: Iterable[int] = ()
    ) -> bool:
        """Does nothing if the state cannot follow this one, as when a recovery ends in a drain."""
        if state not in MOVES[self.state]:
            return False
        event = Event(
            state=state,
            detail=detail,
            recovering_groups=recovering_groups,
            time=self.now.time,
            weights_update=self.now.weights_update and state not in _STOPPING,
        )
        if event != self.now:
            event.time = time.time()
            self.now = event
            self._events.append(event)
            say = {STATE_RECOVERING: log.warning, STATE_FAILED: log.error}.get(state, log.info)
            say(str(self))
        return True

    def show_weights_update(self, is_on: bool) -> None:
        """While it is on, step streams are drained and none is opened."""
        if is_on != self.now.weights_update and not self.is_stopping:
            now = Event()
            now.CopyFrom(self.now)
            now.time, now.weights_update = time.time(), is_on
            self.now = now
            self._events.append(now)

    def progress(self, detail: str) -> None:
        """Says what the start is at."""
        self.move(STATE_STARTING, detail)

    def fail(self, fault: Fault) -> None:
        if not self.over.is_set():
            self.exit_code = fault.exit_code
            self.move(STATE_FAILED, str(fault))
            self.over.set()

    def events(self) -> AsyncIterator[Event]:
        """The state now, and then each change."""
        return self._events.follow(seen=self._events.count - 1)

    async def stopping(self) -> None:
        async for event in self.events():
            if event.state in _STOPPING:
                return
