"""Types of the extension that cffi builds from ring.h."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, SupportsInt, TypeVar, overload, type_check_only

_T = TypeVar("_T")

@type_check_only
class Chars(Protocol):
    def __getitem__(self, index: int) -> bytes: ...

@type_check_only
class CRing:
    readers: int
    label: Chars
    fds: Sequence[int]

@type_check_only
class CEnd:
    slot: int
    blocking: bool
    spin: float
    deadline: float
    message: Chars
    peer: int
    peer_pid: int

class _FFI:
    NULL: CRing
    errno: int
    @overload
    def new(self, ctype: Literal["struct ring *"]) -> CRing: ...
    @overload
    def new(self, ctype: Literal["struct ring_end *"]) -> CEnd: ...
    def gc(self, pointer: _T, destructor: Callable[[_T], None]) -> _T: ...
    def cast(self, ctype: Literal["uintptr_t"], pointer: object) -> SupportsInt: ...
    def string(self, chars: Chars) -> bytes: ...
    def unpack(self, chars: Chars, size: int) -> bytes: ...

class _Lib:
    RING_MIN_CAPACITY: int
    RING_MAX_CAPACITY: int
    RING_MAX_MESSAGE: int
    RING_MAX_READERS: int
    RING_WRITER: int
    RING_WATCH_MS: int
    RING_OK: int
    RING_AGAIN: int
    RING_ARMED: int
    RING_TIMEOUT: int
    RING_PEER_CLOSED: int
    RING_PEER_DIED: int
    RING_CLOSED: int
    RING_TOO_LARGE: int
    RING_CORRUPT: int
    RING_TAKEN: int
    RING_ERRNO: int
    def ring_create(self, ring: CRing, label: bytes, capacity: int, readers: int) -> int: ...
    def ring_attach(self, ring: CRing, fds: list[int], count: int) -> Chars | None: ...
    def ring_destroy(self, ring: CRing) -> None: ...
    def ring_evict(self, ring: CRing, slot: int) -> None: ...
    def ring_readmit(self, ring: CRing, writer: CEnd, slot: int) -> None: ...
    def ring_claim(self, ring: CRing, end: CEnd) -> int: ...
    def ring_watch(self, ring: CRing, end: CEnd) -> bool: ...
    def ring_acknowledge(self, ring: CRing, end: CEnd) -> None: ...
    def ring_close_end(self, ring: CRing, end: CEnd) -> None: ...
    def ring_free_end(self, end: CEnd) -> None: ...
    def ring_send(
        self, ring: CRing, end: CEnd, message: bytes, size: int, timeout: float, resume: bool
    ) -> int: ...
    def ring_recv(self, ring: CRing, end: CEnd, timeout: float, resume: bool) -> int: ...

ffi: _FFI
lib: _Lib
