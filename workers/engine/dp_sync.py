"""Keeps DP groups in step when experts span them: all enter every forward pass, or none does."""

from collections.abc import Iterator

from workers.backends.base import Backend


class DpSync:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_needed = backend.spec.dp > 1
        self._passes_done = 0

    def announce(self, tokens: int) -> None:
        """Comes before each of this group's own passes."""
        if self.is_needed:
            self._passes_done += 1
            self._backend.sync_dp(tokens)

    def remaining(self, passes: int) -> Iterator[None]:
        """After this group's own passes, yields for each further one that another group runs."""
        done, self._passes_done = self._passes_done, 0
        for _ in range(done, passes):
            if not self._backend.sync_dp(0):
                return
            yield
