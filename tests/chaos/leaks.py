"""What an idle instance holds, which no fault may add to."""

import os
import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos.errors import Broken
from tests.chaos.instance import POLL_SECONDS


class Holdings:
    """Made while the instance is idle, and has had no fault."""

    def __init__(self, instance):
        self._instance = instance
        self._descriptors = {role: descriptors(p) for role, p in self._processes().items()}

    def check(self):
        """A process that is on its way out is given time."""
        instance, load = self._instance, self._instance.load

        def all_blocks_are_free():
            load.ask_for_blocks()
            instance.wait_until(lambda: load.blocks_in_use is not None, "the scheduler's count")
            return not load.blocks_in_use

        # A lease ends a moment after its request.
        instance.wait_until(all_blocks_are_free, "blocks to be freed, with no request open")
        deadline = time.monotonic() + instance.patience
        while leaks := self._leaks():
            if time.monotonic() > deadline:
                raise Broken(f"a leak: {'; '.join(leaks)}")
            instance.run_for(POLL_SECONDS)

    def _leaks(self):
        try:
            processes = self._processes()
            leaks = [f"{each} is left over" for each in strays(processes.values())]
            for role, process in processes.items():
                now, before = descriptors(process), self._descriptors[role]
                if now.total() > before.total():
                    leaks.append(f"{role} has more descriptors: {dict(now - before)}")
                if self._instance.mailbox.is_holding(process.pid):
                    leaks.append(f"{role} holds sequences, and so their blocks")
        except psutil.NoSuchProcess as error:
            return [str(error)]
        return leaks

    def _processes(self):
        """By role, all that should be there."""
        instance = self._instance
        found = {
            f"{side}rank {worker.rank}": psutil.Process(worker.pid)
            for side, status in zip(("", "prefill "), instance.statuses(), strict=False)
            for worker in status.workers
        }
        found["the scheduler"] = psutil.Process(instance.load.process.pid)
        for daemon in instance.daemons:
            role = f"the {daemon.log_file.stem}"
            found[role] = psutil.Process(daemon.process.pid)
            if server := fork_server_of(daemon):
                found[f"{role}'s fork server"] = server
        return found


def fork_server_of(daemon):
    for child in psutil.Process(daemon.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "workers.forkserver" in child.cmdline():
                return child
    return None


def strays(expected):
    """Other descendants. Dead orphans are reaped, as init would; a daemon's zombies count."""
    found = []
    for process in set(psutil.Process().children(recursive=True)) - set(expected):
        with suppress(ChildProcessError):
            if os.waitpid(process.pid, os.WNOHANG)[0]:
                continue
        found.append(process)
    return found


def descriptors(process):
    """Counted by what they are open on, without the numbers in its name."""
    kinds = Counter()
    with suppress(FileNotFoundError):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                kinds[re.sub(r"\d+", "N", str(link.readlink()))] += 1
    return kinds
