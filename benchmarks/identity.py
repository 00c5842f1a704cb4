"""What hashing the model adds to a start and to a recovery, on SmolLM2 in the page cache.

The daemon that it is compared with is this module, which reads no file for its identity.
"""

import asyncio
import runpy
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from stepring.identity.folder import ModelFolder

ROUNDS = 7
KILLS = 3


def figures() -> Iterator[object]:
    # Not at the top, where the other daemon would pay for them.
    from benchmarks.figures import ratio, rounds
    from benchmarks.recovery import kill_a_worker
    from tests.checkpoints import smollm2
    from tests.daemon import COMMAND, run_daemon

    commands = {"hashed": COMMAND, "unread": [sys.executable, "-P", "-m", "benchmarks.identity"]}
    starts, recoveries = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(smollm2(), Path(scratch, "model"))
        for _ in range(rounds(ROUNDS)):
            for name, command in commands.items():
                started = time.perf_counter()
                with run_daemon(folder, command=command, device="cpu") as daemon:
                    starts[name].append(time.perf_counter() - started)
                    recoveries[name] += [asyncio.run(kill_a_worker(daemon)) for _ in range(KILLS)]
                    if name == "hashed":
                        (folder / "model.safetensors").touch()
                        recoveries["touched"].append(asyncio.run(kill_a_worker(daemon)))
    unread = "unread", recoveries["unread"]
    yield ratio("a start, hashed / unread", *starts.items(), "s", at_most=1.05)
    yield ratio("a recovery, hashed / unread", ("hashed", recoveries["hashed"]), unread, "s")
    yield ratio("a recovery, touched / unread", ("touched", recoveries["touched"]), unread, "s")


if __name__ == "__main__":
    for method in "config_parts", "text_parts", "weight_parts", "weight_files":
        setattr(ModelFolder, method, lambda *_: {})
    ModelFolder.stamp = lambda _: "always the same"
    runpy.run_module("executor", run_name="__main__")
