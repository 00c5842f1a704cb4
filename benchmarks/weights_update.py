"""From the order to serve other weights until their first token, on an idle daemon with SmolLM2.

The restart is the quickest there is: SIGKILL, a new process at once, and all in the page cache.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.startup import PROMPT
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import prefill, run_daemon

ROUNDS = {"torch": 3, "vllm": 2}
IDLE_SECONDS = 1.0
BACKENDS: dict[str, dict[str, Any]] = {
    "torch": {},
    "vllm": {
        "command": [VLLM_PYTHON, "-P", "-m", "executor"],
        "env": VLLM_ENVIRONMENT,
        "backend_options": {"enforce_eager": True},
    },
}


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as root:
        old, new = (shutil.copytree(smollm2(), Path(root, name)) for name in ("old", "new"))
        _change_a_weight(new / "model.safetensors")
        for backend in BACKENDS:
            yield _measure(backend, old, new)


def _measure(backend: str, old: Path, new: Path) -> Figure:
    settings = {"device": "cpu", "dtype": "float32", "kv_gib": 0.25, "max_model_len": 2048}
    updates, restarts = [], []
    with run_daemon(
        old, backend=backend, weights_dir=old.parent, **settings, **BACKENDS[backend]
    ) as daemon:
        for _ in range(rounds(ROUNDS[backend])):
            identity = _first_token(daemon)
            time.sleep(IDLE_SECONDS)
            began = time.perf_counter()
            daemon.client.update_weights(new)
            if _first_token(daemon) == identity:
                raise RuntimeError("the update has left the identity as it was")
            updates.append(time.perf_counter() - began)

            began = time.perf_counter()
            daemon.kill()
            daemon.start()
            daemon.wait_ready()
            _first_token(daemon)
            restarts.append(time.perf_counter() - began)
    measure = f"{backend}: a restart / an update of the weights"
    return ratio(measure, ("restart", restarts), ("update", updates), "s", at_least=5)


def _first_token(daemon: Any) -> str:
    """Gives the identity of the weights that made it."""
    with daemon.client.open() as stream:
        new = pb.NewSequence(id=1, token_ids=PROMPT[:8], block_ids=[0])
        [_] = stream.run(prefill(new)).token_ids
        return str(daemon.client.info().model.weights_fingerprint)


def _change_a_weight(file: Path) -> None:
    """The lowest bit of the last one, which is bfloat16."""
    with file.open("r+b") as weights:
        weights.seek(-2, 2)
        [byte] = weights.read(1)
        weights.seek(-2, 2)
        weights.write(bytes([byte ^ 1]))
