"""Keeps DP groups in step when experts span them: all enter every forward pass, or none does."""

from collections.abc import Iterator
from contextlib import contextmanager

from workers.backends.base import Backend


class Lockstep:
    """Does nothing in a mesh of one DP group."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._needed = backend.spec.dp > 1
        self._passes_left = 0

    @contextmanager
    def round(self, passes: int) -> Iterator[None]:
        """After this group's own passes, runs dummy batches for as long as another has more."""
        self._passes_left = passes
        yield
        while self._needed and self._passes_left > 0 and self._backend.agree(0):
            self._passes_left -= 1
            self._backend.forward_dummy()

    def announce(self, tokens: int) -> None:
        """Comes before each of this group's own passes."""
        if self._needed:
            self._passes_left -= 1
            self._backend.agree(tokens)
