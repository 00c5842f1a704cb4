"""How much memory SmolLM2's weights take on a rank, as the tensor parallel size grows.

Each rank is a fresh process that reads its own resident memory before and after it loads. That
counts all that loading leaves behind: the heap's gaps, the process groups and library code.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure, ratio
from stepring.v1.worker_pb2 import Spec

SIZES = (1, 2, 3)
TIMEOUT = 300.0
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}


def figures() -> Iterator[Figure]:
    """The largest rank's growth at each size, computing in float32 on the cpu."""
    from tests.checkpoints import smollm2

    folder = smollm2()
    whole, *parts = ((f"tp {tp}", [max(_run_ranks(folder, tp)) / 2**20]) for tp in SIZES)
    for tp, part in zip(SIZES[1:], parts, strict=True):
        measure = f"a rank's weight memory, tp {tp} / tp 1"
        yield ratio(measure, part, whole, "MiB", at_most=round(1.15 / tp, 3))


def _make_spec(folder: Path, tp: int) -> Spec:
    from executor.config.settings import Settings
    from executor.config.topology import make_topology
    from executor.plan import make_spec
    from tests.resolved import read_model

    given = {"model": str(folder), "device": "cpu", "dtype": "float32", "kv_blocks": 1, "tp": tp}
    settings = Settings.model_validate(given)
    model = read_model(folder)
    return make_spec(settings, model, make_topology(settings.layout, model.shape))


def _run_ranks(folder: Path, tp: int) -> list[int]:
    spec = _make_spec(folder, tp)
    with contextlib.ExitStack() as stack:
        spec.rendezvous = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        ranks = []
        for rank in range(tp):
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, spec.SerializeToString().hex(), str(rank)],
                env=os.environ | ENVIRONMENT,
                stdout=subprocess.PIPE,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in ranks]
    if any(process.returncode for process in ranks):
        raise RuntimeError(f"a rank failed to load at tp {tp}; its error is above")
    return [int(output.splitlines()[-1]) for output in outputs]  # loading logs to stdout


def _load(spec: Spec, rank: int) -> None:
    from workers.backends.torch import TorchBackend
    from workers.placement import Placement

    backend = TorchBackend(spec, Placement(rank, spec.tp, rank, spec.tp, rank))
    before = psutil.Process().memory_info().rss
    backend.load()
    print(psutil.Process().memory_info().rss - before)
    backend.groups.close()


if __name__ == "__main__":
    _load(Spec.FromString(bytes.fromhex(sys.argv[1])), int(sys.argv[2]))
