"""A backend on which a trace takes as long to write as a test likes."""

import ctypes
import shlex
from pathlib import Path

from tests.doubles import NullBackend
from workers.platform.trace import TorchTrace


class SlowDiskBackend(NullBackend):
    """While the file `hold` exists, it writes. Like torch, it keeps the GIL meanwhile."""

    def load(self):
        save, hold = TorchTrace.save, self.options["hold"]

        def save_slowly(trace):
            if Path(hold).exists():
                print("writing the trace", flush=True)
                wait = f"while [ -e {shlex.quote(hold)} ]; do sleep 0.05; done"
                ctypes.PyDLL(None).system(wait.encode())
            return save(trace)

        TorchTrace.save = save_slowly
        return super().load()
