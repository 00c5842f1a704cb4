from pathlib import Path

from tests.daemon import wait_for
from tests.doubles import NullBackend


class GatedBackend(NullBackend):
    """Its load lasts for as long as there is a file named gate beside the model's folder."""

    def load(self):
        if (gate := Path(self.spec.model_dir).with_name("gate")).exists():
            gate.write_text("loading")
            wait_for(lambda: not gate.exists())
        return super().load()
