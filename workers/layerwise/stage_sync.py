"""Keeps an edge's DP groups in the same layers at the same time, when experts span them."""

from workers.backends.torch.split import SplitBackend, Stage

NOTHING = 0


class StageSync:
    """Each group says which stage it wants. All run the latest, some as a dummy batch."""

    def __init__(self, backend: SplitBackend) -> None:
        self._backend = backend

    def wait_for(self, stage: int, tokens: int) -> None:
        """Returns when it is this stage's turn."""
        backend = self._backend
        while backend.spec.dp > 1 and (chosen := backend.latest_stage(stage)):
            backend.sync_dp(tokens if chosen == stage else 0)
            if chosen == stage:
                return
            backend.dummy(Stage(chosen))

    def finish(self) -> None:
        """Ends every call: goes along with the other groups until none wants anything."""
        self.wait_for(NOTHING, 0)

    def run_dummy(self) -> None:
        for stage in Stage.FRONT, Stage.BACK:
            self.wait_for(stage, 1)
            self._backend.dummy(stage)
