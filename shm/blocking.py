"""Ends that block their thread, with the GIL released.

A long wait comes back from C as RING_AGAIN now and then, which lets signal handlers run.
"""

from shm._ring import ffi, lib
from shm.ring import End, Ring

# Enough for a scheduler to answer a result. An end whose waits are longer stops spinning.
SPIN_SECONDS = 1e-3

# Looked up once: these calls sit between two device steps.
_send, _recv, _unpack, _AGAIN = lib.ring_send, lib.ring_recv, ffi.unpack, lib.RING_AGAIN


class Writer(End):
    def __init__(self, ring: Ring, *, spin: float = SPIN_SECONDS) -> None:
        super().__init__(ring, None, blocking=True, spin=spin)

    def send(self, data: bytes, timeout: float) -> None:
        """Queues `data` for every reader. If it times out, no reader sees any of it."""
        status = _send(self._ring, self._end, data, len(data), timeout, False)
        while status:
            if status != _AGAIN:
                raise self._error(status)
            status = _send(self._ring, self._end, data, len(data), timeout, True)


class Reader(End):
    def __init__(self, ring: Ring, index: int = 0, *, spin: float = SPIN_SECONDS) -> None:
        super().__init__(ring, index, blocking=True, spin=spin)

    def recv(self, timeout: float) -> bytes:
        """Returns the next message. If it times out, the next call carries on where it stopped."""
        size = _recv(self._ring, self._end, timeout, False)
        while size < 0:
            if size != _AGAIN:
                raise self._error(size)
            size = _recv(self._ring, self._end, timeout, True)
        return _unpack(self._end.message, size)
