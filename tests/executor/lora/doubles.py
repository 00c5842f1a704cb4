"""The torch backend, with faults in rank 1's loads while certain files exist."""

import os
import time
from pathlib import Path

from workers.backends.torch import TorchBackend

BACKEND = f"{__name__}:Troubled"


class Troubled(TorchBackend):
    def load(self):
        kv = super().load()
        if self.placement.rank == 1:
            switches = Path(os.environ["LORA_SWITCHES"])
            prepare, add = self.lora.prepare, self.lora.add

            def slow_prepare(contents):
                while (switches / "slow").exists():
                    (switches / "waiting").touch()
                    time.sleep(0.01)
                return prepare(contents)

            def failing_add(weights):
                if (switches / "failing").exists():
                    raise RuntimeError("the slot could not be filled")
                add(weights)

            self.lora.prepare, self.lora.add = slow_prepare, failing_add
        return kv
