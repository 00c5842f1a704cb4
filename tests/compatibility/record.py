"""Records a release's surface under releases/. The tests read today's with the same code.

mkdir /tmp/release && git archive TAG | tar -x -C /tmp/release
(cd /tmp/release && python setup.py build_ext --inplace)
python -m tests.compatibility.record /tmp/release
"""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stepring import Client
from tests.checkpoints import tiny_checkpoint
from tests.compatibility import descriptors, surface
from tests.daemon import COMMAND, environment, free_address, popen

TIMEOUT = 240


@dataclass
class Daemon:
    checkout: Path
    model: Path
    address: str
    metrics_address: str
    process: subprocess.Popen


@contextmanager
def serving(checkout, model):
    """A daemon that runs the checkout's code, whichever release that is."""
    address, metrics = free_address(), free_address()
    flags = ["--model", model, "--device", "cpu", "--kv-blocks", "32"]
    flags += ["--listen", address, "--metrics-listen", metrics]
    process = popen(
        [*COMMAND, "serve", *flags],
        env=environment() | {"PYTHONPATH": str(checkout)},
    )
    try:
        with Client(address) as client:
            client.wait_healthy(TIMEOUT)
        yield Daemon(checkout, model, address, metrics, process)
    finally:
        process.kill()
        process.wait(TIMEOUT)


def read_surface(daemon):
    """Ends the daemon, since its exit code is a part."""
    arguments = [daemon.checkout, daemon.model, daemon.address, daemon.metrics_address]
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("probe"), *arguments],
        env=environment() | {"PYTHONPATH": str(daemon.checkout)},
        timeout=TIMEOUT,
    )
    parts = json.loads(output)
    daemon.process.terminate()
    parts["exit_codes"]["serve, on SIGTERM"] = [f"exits {daemon.process.wait(TIMEOUT)}"]
    return parts | {"protos": descriptors.describe(descriptors.compile_from(daemon.checkout))}


def main():
    checkout = Path(sys.argv[1]).resolve()
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(checkout, tiny_checkpoint(Path(scratch), "llama")) as daemon,
    ):
        parts = read_surface(daemon)
    folder = surface.RELEASES / version
    folder.mkdir(parents=True, exist_ok=True)
    surface.save(parts, folder)
    descriptors.save(descriptors.compile_from(checkout), folder / surface.DESCRIPTORS)
    shutil.copy(checkout / "examples" / surface.SCHEDULER, folder)


if __name__ == "__main__":
    main()
