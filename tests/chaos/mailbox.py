"""A folder through which the harness gives workers orders, and sees who holds sequences."""

import signal
import time
from contextlib import suppress
from pathlib import Path

STACKS_SIGNAL = signal.SIGWINCH  # a process that has no handler for it ignores it
ANYONE = "anyone"


class Mailbox:
    def __init__(self, folder):
        self.folder = Path(folder)

    def post(self, order, stage, pid=ANYONE):
        """Gives a link that goes away when a worker has reached the stage and taken the order."""
        link = self.folder / f"{stage}-{pid}"
        link.symlink_to(order)  # appears with its content, unlike a file
        return link

    def take(self, stage, pid):
        for name in (pid, ANYONE):
            link = self.folder / f"{stage}-{name}"
            with suppress(FileNotFoundError):
                order = link.readlink().name
                link.unlink()
                return order
        return None

    def close_gate(self):
        """Gives a file. Until it is gone, a worker that is told to "wait" does."""
        (gate := self.folder / "gate").touch()
        return gate

    def wait_at_gate(self):
        while (self.folder / "gate").exists():
            time.sleep(0.01)

    def set_holding(self, pid, holds):
        file = self.folder / f"holding-{pid}"
        if holds:
            file.touch()
        else:
            file.unlink()

    def is_holding(self, pid):
        return (self.folder / f"holding-{pid}").exists()
