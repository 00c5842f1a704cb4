"""Keeps DP groups in step when experts span them: all enter every forward pass, or none does."""

from workers.backends.base import Backend


class Lockstep:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_needed = backend.spec.dp > 1
        self._passes_done = 0

    def finish(self, passes: int) -> None:
        """After this group's own passes, runs dummy batches for as long as another has more."""
        for _ in range(self._passes_done, passes):
            if not self._backend.agree(0):
                break
            self._backend.forward_dummy()
        self._passes_done = 0

    def announce(self, tokens: int) -> None:
        """Comes before each of this group's own passes."""
        if self.is_needed:
            self._passes_done += 1
            self._backend.agree(tokens)
