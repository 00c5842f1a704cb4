"""The torch backend, on a network that stalls or flips a bit while a file says so."""

import os
import time
from contextlib import nullcontext
from pathlib import Path

from workers.backends.torch import TorchBackend
from workers.transfer import plan
from workers.transfer.transport import Inline


class BadNetworkBackend(TorchBackend):
    """The files are in NETWORK_FAULTS: `stall` and `damage`. It makes `stalled` and `read`."""

    def __init__(self, spec, placement):
        super().__init__(spec, placement)
        self._folder = Path(os.environ["NETWORK_FAULTS"])
        plan.CHUNK_BYTES = 1  # so that a prompt takes several chunks
        Inline.sending = lambda _: nullcontext(self._carry)

    def read_blocks(self, block_ids):
        while (self._folder / "stall").exists():
            (self._folder / "stalled").touch()
            time.sleep(0.01)
        (self._folder / "read").touch()
        return super().read_blocks(block_ids)

    def _carry(self, chunk):
        if len(chunk) > 100 and (self._folder / "damage").exists():
            chunk = bytearray(chunk)
            chunk[77] ^= 4
        return chunk
