"""What an idle instance holds, which no fault may add to."""

import re
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos.errors import Broken
from tests.chaos.instance import POLL_SECONDS

# Less than any tensor store or KV cache here, for records whose length varies.
MEMORY_SLACK = 1 << 14
FORK_SERVER = "workers.forkserver"


class Holdings:
    """Made while the instance is idle, and has had no fault."""

    def __init__(self, instance):
        self._instance = instance
        self._descriptors = {role: descriptors(p) for role, p in self._processes().items()}
        self._memory = shared_memory(self._processes().values())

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
            instance.run_for(4 * POLL_SECONDS)

    def _leaks(self):
        try:
            processes = self._processes()
            leaks = [
                f"{each} is left over"
                for each in self._instance.processes() - set(processes.values())
            ]
            memory = shared_memory(processes.values())
            if memory.total() > self._memory.total() + MEMORY_SLACK:
                leaks.append(
                    f"there are more bytes of shared memory: {dict(memory - self._memory)}"
                )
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
        for role, worker in list(found.items()):
            if tracker := child_of(worker, "resource_tracker"):  # which vLLM's shared memory brings
                found[f"{role}'s tracker"] = tracker
        found["the scheduler"] = psutil.Process(instance.load.process.pid)
        for daemon in instance.daemons:
            role = f"the {daemon.name}"
            found[role] = psutil.Process(daemon.process.pid)
            for module in FORK_SERVER, "workers.grammars":
                if child := child_of(daemon.process, module):
                    found[f"{role}'s {module}"] = child
        return found


def child_of(parent, module):
    for child in psutil.Process(parent.pid).children():
        with suppress(psutil.NoSuchProcess):
            if module in " ".join(child.cmdline()):
                return child
    return None


def shared_memory(processes):
    """The bytes of their memfds, open or only mapped, by name. Weights and KV live in those."""
    files = {}
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if "/memfd:" in line:
                    addresses, _, _, _, inode, name = line.split(maxsplit=5)
                    start, end = (int(each, 16) for each in addresses.split("-"))
                    files[int(inode)] = max(files.get(int(inode), (0, name)), (end - start, name))
    for process in processes:
        for link in Path(f"/proc/{process.pid}/fd").glob("*"):
            with suppress(FileNotFoundError):
                if (name := str(link.readlink())).startswith("/memfd:"):
                    files[link.stat().st_ino] = link.stat().st_size, name
    sizes = Counter()
    for size, name in files.values():
        sizes[re.sub(r"\d+", "N", name)] += size
    return sizes


def descriptors(process):
    """Counted by what they are open on, without the numbers in its name."""
    kinds = Counter()
    with suppress(FileNotFoundError):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                kinds[re.sub(r"\d+", "N", str(link.readlink()))] += 1
    return kinds
