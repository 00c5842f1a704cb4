import time
from pathlib import Path

from tests.daemon import wait_for
from workers.backends.torch import TorchBackend


class GatedUpdateBackend(TorchBackend):
    """Files in --weights-dir hold it up: `loaded` and `settling` in an update, `slow` in a pass."""

    root = None  # from the first update on

    def check_weights(self, folder):
        self.root = Path(folder).parent
        super().check_weights(folder)

    def forward(self, rows, feedback=None):
        if self.root and (self.root / "slow").exists():
            time.sleep(0.1)
        super().forward(rows, feedback)

    def update_weights(self, folder, version):
        super().update_weights(folder, version)
        self._pass("loaded")

    def settle_weights(self, version):
        self._pass("settling")
        super().settle_weights(version)

    def _pass(self, name):
        if self.root and (gate := self.root / name).exists():
            gate.write_text("here")
            wait_for(lambda: not gate.exists())
