"""A DP group's exported blocks, from the export until they may be written again.

Locks and unlocks travel in line with the steps, so that all ranks refuse the same writes.
"""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from executor.dispatch.batcher import Batcher
from executor.dispatch.lane import CallError
from executor.dispatch.pulled_blocks import PulledBlocks
from executor.event_log import EventLog
from stepring.v1 import executor_pb2 as pb
from stepring.v1.transfer_pb2 import LEASE_END_EXPIRED, LEASE_END_RELEASED, LeaseEnd, LeaseEvent
from stepring.v1.worker_pb2 import Locks, Reply

MAX_LEASES = 4096
MAX_SECONDS = 86400
# Behind a long step, further unlocks are gathered, so that they cannot fill the lane.
MAX_UNLOCKS_IN_FLIGHT = 8


@dataclass
class Lease:
    export: pb.Export
    expiry: asyncio.TimerHandle | None = None


class BlockLeases:
    def __init__(
        self, batcher: Batcher, group: int, epoch: pb.Epoch, info: pb.Info, default_seconds: float
    ) -> None:
        """`group` counts from the mesh's first, and `epoch` is always its current one."""
        self.live: dict[str, Lease] = {}
        self.pulled = PulledBlocks()  # on the decode side; each epoch has its own
        self._batcher = batcher
        self._group = group
        self._epoch = epoch
        self._info = info
        self._default_seconds = default_seconds
        self._to_unlock: list[LeaseEvent] = []
        self._unlocks_in_flight = 0
        self._ended: EventLog[LeaseEvent] = EventLog(MAX_LEASES)

    def add(self, export: pb.Export) -> asyncio.Future[Reply]:
        self._check(export)
        handle = secrets.token_hex(16)
        self.live[handle] = Lease(export)
        locked = self.submit(Locks(handle=handle, block_ids=export.block_ids, tokens=export.tokens))
        locked.add_done_callback(partial(self._on_locked, handle, export.seconds))
        return locked

    def keep(self, handle: str, seconds: float) -> None:
        """For at least this much longer."""
        loop = asyncio.get_running_loop()
        if lease := self.live.get(handle):
            if lease.expiry:
                seconds = max(seconds, lease.expiry.when() - loop.time())
                lease.expiry.cancel()
            lease.expiry = loop.call_later(seconds, partial(self.end, handle, LEASE_END_EXPIRED))

    def end(self, handle: str, how: LeaseEnd.ValueType) -> None:
        if lease := self.live.pop(handle, None):
            if lease.expiry:
                lease.expiry.cancel()
            self._to_unlock.append(LeaseEvent(id=lease.export.id, handle=handle, end=how))
            self._unlock()

    def release_all(self) -> None:
        for handle in list(self.live):
            self.end(handle, LEASE_END_RELEASED)

    def end_epoch(self) -> None:
        """The workers drop their locks by themselves."""
        for lease in self.live.values():
            if lease.expiry:
                lease.expiry.cancel()
        self.live, self._to_unlock, self.pulled = {}, [], PulledBlocks()
        self._ended.close()
        self._ended = EventLog(MAX_LEASES)

    def fate_of(self, handle: str) -> LeaseEnd.ValueType | None:
        ended = (*self._ended.recent, *self._to_unlock)
        return next((event.end for event in ended if event.handle == handle), None)

    def events(self) -> AsyncIterator[LeaseEvent]:
        """From the epoch's start until its end."""
        return self._ended.follow()

    def submit(self, locks: Locks) -> asyncio.Future[Reply]:
        return self._batcher.submit(self._group, self._epoch.number, b"", 0, locks)

    def _on_locked(self, handle: str, seconds: float, locked: asyncio.Future[Reply]) -> None:
        """The ranks refuse an export of KV that has not been written."""
        is_answered = not (locked.cancelled() or locked.exception())
        if is_answered and pb.RunResponse.FromString(locked.result().run).handle:
            self.keep(handle, seconds or self._default_seconds)
        else:
            self.live.pop(handle, None)

    def _unlock(self) -> None:
        if self._to_unlock and self._unlocks_in_flight < MAX_UNLOCKS_IN_FLIGHT:
            events, self._to_unlock = self._to_unlock, []
            self._unlocks_in_flight += 1
            unlocked = self.submit(Locks(unlock=[event.handle for event in events]))
            unlocked.add_done_callback(self._on_unlocked)
            # No need to wait: any step that follows from these comes behind the unlock.
            self._ended.append(*events)

    def _on_unlocked(self, _: object) -> None:
        self._unlocks_in_flight -= 1
        self._unlock()

    def _check(self, export: pb.Export) -> None:
        require_role(self._info, pb.ROLE_PREFILL, "export KV")
        if len(self.live) >= MAX_LEASES:
            message = f"export: {MAX_LEASES} leases are live, which is the limit"
            raise CallError(pb.CODE_RESOURCE_EXHAUSTED, message)
        if not 0 < export.tokens < self._info.model.max_model_len:
            raise invalid("tokens", "must be at least 1, and below the model's limit")
        if not 0 <= export.seconds <= MAX_SECONDS:
            raise invalid("seconds", f"must be from 0 to {MAX_SECONDS}")
        check_table(list(export.block_ids), export.tokens, self._info.kv)


def require_role(info: pb.Info, role: pb.Role.ValueType, purpose: str) -> None:
    if info.role != role:
        has, needs = (pb.Role.Name(r).removeprefix("ROLE_").lower() for r in (info.role, role))
        raise CallError(
            pb.CODE_FAILED_PRECONDITION,
            f"only a {needs} instance can {purpose}, and this one's role is {has}; "
            f"start it with --role {needs}, or run `stepring role {needs}`",
        )


def check_table(block_ids: list[int], tokens: int, kv: pb.KvInfo) -> None:
    if len(block_ids) != (needed := math.ceil(tokens / kv.block_size)):
        raise invalid("block_ids", f"{tokens} tokens take {needed} blocks, not {len(block_ids)}")
    if (highest := max(block_ids, default=0)) >= kv.device_blocks:
        raise invalid("block_ids", f"block {highest} is out of range: there are {kv.device_blocks}")
    if len(set(block_ids)) < len(block_ids):
        raise invalid("block_ids", "a block appears twice")


def invalid(field: str, why: str) -> CallError:
    return CallError(pb.CODE_INVALID_ARGUMENT, f"{field}: {why}", field=field)
