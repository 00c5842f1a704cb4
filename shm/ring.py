"""The mapping of a ring, and what all of its ends have in common."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from shm._ring import ffi, lib
from shm.errors import BadRing, MessageTooLarge, PeerGone, RingError

if TYPE_CHECKING:
    from shm._ring import CRing


class Ring:
    """One process's mapping of a ring. Get one from `create` or `attach`."""

    def __init__(self, mapped: CRing) -> None:
        # A C call keeps its arguments alive, so the memory is unmapped only after the last call
        # has returned, whichever thread closes the ring.
        self._ring = ffi.gc(mapped, lib.ring_destroy)
        self._ends: set[End] = set()
        self._readers = mapped.readers
        self.label = ffi.string(mapped.label).decode(errors="replace")
        self.fds: tuple[int, ...] = tuple(mapped.fds[0 : mapped.readers + 2])
        """What a child needs for `attach`. The ring owns them: do not close them or a duplicate."""

    @classmethod
    def create(cls, label: str, capacity: int, readers: int = 1) -> Self:
        """Makes a ring of `capacity` bytes. Errors and /proc/PID/fd show the label."""
        least, most = lib.RING_MIN_CAPACITY, lib.RING_MAX_CAPACITY
        if not least <= capacity <= most or capacity.bit_count() != 1:
            raise ValueError(f"capacity is {capacity}; use a power of two from {least} to {most}")
        if not 1 <= readers <= lib.RING_MAX_READERS:
            raise ValueError(f"a ring has 1 to {lib.RING_MAX_READERS} readers, not {readers}")
        mapped = ffi.new("struct ring *")
        if lib.ring_create(mapped, label.encode(), capacity, readers) != lib.RING_OK:
            raise OSError(ffi.errno, f"cannot create ring {label!r}: {os.strerror(ffi.errno)}")
        return cls(mapped)

    @classmethod
    def attach(cls, fds: Sequence[int]) -> Self:
        """Maps an inherited ring, once per process. Owns `fds` from now on, even if it fails."""
        mapped = ffi.new("struct ring *")
        if problem := lib.ring_attach(mapped, list(fds), len(fds)):
            for fd in set(fds):
                with contextlib.suppress(OSError):
                    os.close(fd)
            raise BadRing(
                f"descriptors {list(fds)} are not a usable ring: {ffi.string(problem).decode()}; "
                "pass all of Ring.fds, in order, from the same release of stepring"
            )
        return cls(mapped)

    def evict(self, reader: int) -> None:
        """Stops holding space for a reader, attached or not, until the writer readmits it."""
        lib.ring_evict(self._ring, self._slot_of(reader))

    def close(self) -> None:
        """Closes the ends that were made from this object, then the mapping and descriptors."""
        for end in list(self._ends):
            end.close()
        self._ring = ffi.NULL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _slot_of(self, reader: int) -> int:
        if not 0 <= reader < self._readers:
            raise ValueError(
                f"ring {self.label!r} has readers 0 to {self._readers - 1}, not {reader}"
            )
        return reader + 1


class End:
    """The writer (`reader` is None) or one reader. One thread or task uses it at a time."""

    def __init__(self, ring: Ring, reader: int | None, *, blocking: bool, spin: float) -> None:
        self._label, self._ring, self._siblings = ring.label, ring._ring, ring._ends
        self._end = ffi.gc(ffi.new("struct ring_end *"), lib.ring_free_end)
        self._end.slot = lib.RING_WRITER if reader is None else ring._slot_of(reader)
        self._end.blocking, self._end.spin = blocking, spin
        if status := lib.ring_claim(self._ring, self._end):
            self._ring = ffi.NULL
            raise self._error(status)
        self._siblings.add(self)

    def close(self) -> None:
        """Gives peers PeerGone once they would wait for this end, and ends a wait of its own."""
        lib.ring_close_end(self._ring, self._end)
        self._ring = ffi.NULL
        self._siblings.discard(self)

    def _name(self, slot: int) -> str:
        role = "the writer" if slot == lib.RING_WRITER else f"reader {slot - 1}"
        return f"{role} of ring {self._label!r}"

    def _error(self, status: int) -> Exception:
        name, peer = self._name(self._end.slot), self._end.peer
        match status:
            case lib.RING_TIMEOUT:
                return TimeoutError(f"{name} timed out")
            case lib.RING_PEER_CLOSED | lib.RING_PEER_DIED:
                fate = "closed its end" if status == lib.RING_PEER_CLOSED else "died"
                return PeerGone(
                    f"{self._name(peer)} (pid {self._end.peer_pid}) {fate}",
                    reader=None if peer == lib.RING_WRITER else peer - 1,
                )
            case lib.RING_TOO_LARGE:
                limit = lib.RING_MAX_MESSAGE >> 20
                return MessageTooLarge(f"{name} got a message over {limit} MiB; send it in parts")
            case lib.RING_CORRUPT:
                return BadRing(f"{name} found the shared memory damaged; make a new ring")
            case lib.RING_CLOSED:
                return RingError(f"{name} was closed or evicted")
            case lib.RING_TAKEN:
                return RingError(f"{name} was already taken or evicted")
            case _:
                return OSError(ffi.errno, f"{name}: {os.strerror(ffi.errno)}")
