"""Mooncake's transfer engine as a transport: the reader fetches each chunk from a staging slot.

Slots are host memory of their own, never the KV cache. The engine cannot take back a transfer, so
only that keeps a late one from landing in blocks that have a new owner.
"""

import itertools
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from mooncake.engine import TransferEngine

from stepring.v1.executor_pb2 import CODE_RESOURCE_EXHAUSTED, CODE_UNAVAILABLE
from stepring.v1.peer_pb2 import Staged
from stepring.v1.worker_pb2 import TransferSpec
from workers.errors import ConfigError
from workers.transfer.errors import TransferError
from workers.transfer.plan import CHUNK_BYTES
from workers.transfer.transport import WINDOW, Convert, Transport

MAX_SLOTS = 1024
# A read that has failed may still be running, so its slot rests for this long.
QUARANTINE_SECONDS = 600


@dataclass(eq=False)
class _Slot:
    memory: memoryview
    address: int
    free_at: float = 0


class Mooncake(Transport):
    def __init__(self, spec: TransferSpec, host: str) -> None:
        os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
        if spec.mooncake_protocol == "tcp":
            # Otherwise it takes RDMA wherever it finds it, and connects anew for every chunk.
            os.environ.setdefault("MC_FORCE_TCP", "1")
            os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        name = f"[{host}]" if ":" in host else host
        self._engine = TransferEngine()
        if self._engine.initialize(name, "P2PHANDSHAKE", spec.mooncake_protocol, ""):
            raise ConfigError(f"Mooncake cannot start {spec.mooncake_protocol} on {host}")
        self._segment = f"{name}:{self._engine.get_rpc_port()}"
        self._lock = threading.Lock()
        self._free: list[_Slot] = []
        self._slots = 0

    @contextmanager
    def sending(self) -> Iterator[Convert]:
        turns = itertools.cycle(range(WINDOW))
        slots: dict[int, _Slot] = {}

        def stage(chunk: memoryview) -> memoryview:
            slot = self._fit(slots, next(turns), len(chunk))
            slot.memory[: len(chunk)] = chunk
            staged = Staged(segment=self._segment, address=slot.address, size=len(chunk))
            return memoryview(staged.SerializeToString())

        try:
            yield stage
        finally:
            self._free += slots.values()

    @contextmanager
    def receiving(self) -> Iterator[Convert]:
        slots: dict[int, _Slot] = {}

        def fetch(message: memoryview) -> memoryview:
            staged = Staged.FromString(bytes(message))
            slot = self._fit(slots, 0, staged.size)
            if self._engine.transfer_sync_read(
                staged.segment, slot.address, staged.address, staged.size
            ):
                slot.free_at = time.monotonic() + QUARANTINE_SECONDS
                raise TransferError(CODE_UNAVAILABLE, f"Mooncake cannot read from {staged.segment}")
            return slot.memory[: staged.size]

        try:
            yield fetch
        finally:
            self._free += slots.values()

    def _fit(self, slots: dict[int, _Slot], place: int, size: int) -> _Slot:
        """A stream's slot at that place, made large enough."""
        if place in slots and len(slots[place].memory) < size:
            self._free.append(slots.pop(place))
        if place not in slots:
            slots[place] = self._take(size)
        return slots[place]

    def _take(self, size: int) -> _Slot:
        with self._lock:
            for slot in self._free:
                if len(slot.memory) >= size and slot.free_at <= time.monotonic():
                    self._free.remove(slot)
                    return slot
            if self._slots >= MAX_SLOTS:
                raise TransferError(CODE_RESOURCE_EXHAUSTED, "all of Mooncake's slots are in use")
            memory = memoryview(mmap.mmap(-1, max(size, CHUNK_BYTES), flags=mmap.MAP_PRIVATE))
            slot = _Slot(memory, np.frombuffer(memory, np.uint8).ctypes.data)
            if self._engine.register_memory(slot.address, len(memory)):
                raise TransferError(CODE_RESOURCE_EXHAUSTED, "Mooncake cannot register memory")
            self._slots += 1
            return slot
