"""Ends that block their thread, with the GIL released. Signal handlers run during a wait."""

from shm._port import Port
from shm._ring import ffi
from shm.ring import End, Ring

# Enough for a scheduler to answer a result. An end whose waits are longer stops spinning.
SPIN_SECONDS = 1e-3


class _BlockingEnd(End):
    def __init__(self, ring: Ring, reader: int | None, spin: float) -> None:
        super().__init__(ring, reader, blocking=True, spin=spin)
        self._port = self._make_port()

    def close(self) -> None:
        super().close()
        self._port = self._make_port()  # a call under way keeps the old one, and so the mapping

    def _make_port(self) -> Port:
        owners = self._ring, self._end
        ring, end = (int(ffi.cast("uintptr_t", each)) for each in owners)
        return Port(ring, end, owners)


class Writer(_BlockingEnd):
    def __init__(self, ring: Ring, *, spin: float = SPIN_SECONDS) -> None:
        super().__init__(ring, None, spin)

    def send(self, data: bytes, timeout: float) -> None:
        """Queues `data` for every reader. If it times out, no reader sees any of it."""
        if status := self._port.send(data, timeout):
            raise self._error(status)


class Reader(_BlockingEnd):
    def __init__(self, ring: Ring, index: int = 0, *, spin: float = SPIN_SECONDS) -> None:
        super().__init__(ring, index, spin)

    def recv(self, timeout: float) -> bytes:
        """Returns the next message. If it times out, the next call carries on where it stopped."""
        outcome = self._port.recv(timeout)
        if isinstance(outcome, bytes):
            return outcome
        raise self._error(outcome)
