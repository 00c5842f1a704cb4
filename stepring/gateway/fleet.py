"""The daemons of one role, as they come and go."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from stepring import Tls
from stepring.gateway.attachment import RECOVERY_TIMEOUT, Attachment
from stepring.scheduler.driver import LONG_OUTAGE

READ_SECONDS = 1.0
READ_TIMEOUT = 10.0
REVIEW_SECONDS = 0.25
LEAVE_TIMEOUT = 2.0
MAX_LISTED = 1024

log = logging.getLogger("stepring")


class Listing(Protocol):
    """Names daemons, such as a file or a name in DNS does."""

    async def read(self) -> Sequence[str]:
        """Their addresses now. Raises OSError or ValueError if it cannot tell."""


@dataclass
class _Member:
    daemon: Attachment
    task: asyncio.Task[None]
    unlisted_at: float | None = None
    left_while_down: bool = False  # so it may be on its way back, perhaps at another address


class Fleet:
    """Iterates over the daemons that requests may go to, or wait for."""

    _tasks: asyncio.TaskGroup

    def __init__(self, listings: Sequence[Listing], tls: Tls | None = None) -> None:
        self._tls = tls
        self._listings = listings
        self._listed: list[Sequence[str]] = [() for _ in listings]
        self._members: dict[str, _Member] = {}
        self._in_use: list[Attachment] = []

    def __iter__(self) -> Iterator[Attachment]:
        return iter(self._in_use)

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Fleet"]:
        async with asyncio.TaskGroup() as self._tasks:
            jobs = [self._keep_reviewing(), *map(self._keep_reading, range(len(self._listings)))]
            own = [self._tasks.create_task(job) for job in jobs]
            yield self
            for task in own:
                task.cancel()
            for address in list(self._members):
                self._dismiss(address)

    async def _keep_reading(self, index: int) -> None:
        listing, last_problem = self._listings[index], ""
        before: Sequence[str] = ()
        while True:
            try:
                now = await _read(listing)
            except (OSError, ValueError) as error:
                problem = getattr(error, "strerror", None) or str(error) or "no answer"
                if problem != last_problem:
                    log.warning("%s: %s; its daemons stay as they were", listing, problem)
                last_problem = problem
            else:
                # One reading that lacks a daemon may be of a file that is half written.
                self._listed[index], before, last_problem = [*now, *before], now, ""
                self._review()
            await asyncio.sleep(READ_SECONDS)

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(REVIEW_SECONDS)
            self._review()

    def _review(self) -> None:
        addresses = dict.fromkeys(address for each in self._listed for address in each)
        listed = [self._enlist(address) for address in addresses]
        self._in_use = list(listed)
        for address, member in list(self._members.items()):
            if address in addresses:
                continue
            if member.unlisted_at is None:
                log.info("%s is no longer listed", address)
                member.unlisted_at = time.monotonic()
                member.left_while_down = not member.daemon.is_up
            if _is_needed(member, listed):
                self._in_use.append(member.daemon)
            elif member.daemon.is_idle:
                self._dismiss(address)
        self._move_jobs_off_outages()

    def _enlist(self, address: str) -> Attachment:
        if not (member := self._members.get(address)):
            daemon = Attachment(address, self._tls)
            member = self._members[address] = _Member(daemon, self._tasks.create_task(daemon.run()))
        member.unlisted_at = None
        return member.daemon

    def _dismiss(self, address: str) -> None:
        member = self._members.pop(address)
        member.daemon.leave()
        asyncio.get_running_loop().call_later(LEAVE_TIMEOUT, member.task.cancel)

    def _move_jobs_off_outages(self) -> None:
        """With nowhere else to go, they stay, and go on from their KV if that was kept."""
        for member in self._members.values():
            daemon = member.daemon
            if daemon.is_idle or daemon.is_stopping or daemon.down_for <= LONG_OUTAGE:
                continue
            up = [other for other in self._in_use if other.is_up]
            if any(card.is_among(other.cards) for card in daemon.cards.values() for other in up):
                daemon.evict()


async def _read(listing: Listing) -> Sequence[str]:
    async with asyncio.timeout(READ_TIMEOUT):
        addresses = await listing.read()
    if not 0 < len(addresses) <= MAX_LISTED:
        raise ValueError(f"it names {len(addresses)} daemons, and may name 1 to {MAX_LISTED}")
    return addresses


def _is_needed(member: _Member, listed: Sequence[Attachment]) -> bool:
    """Whether a daemon that is no longer listed stays, for want of a better one."""
    daemon = member.daemon
    if daemon.is_up and not any(each.is_up for each in listed):
        return True
    # Its model is then still known, so requests for it wait, and get no 404.
    is_recent = time.monotonic() < (member.unlisted_at or 0) + RECOVERY_TIMEOUT
    bases = {card.base for card in daemon.cards.values()}
    is_last = bool(bases) and not any(base in each.cards for base in bases for each in listed)
    return member.left_while_down and is_recent and is_last
