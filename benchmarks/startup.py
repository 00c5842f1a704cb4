"""From the start of a server's process to the first token of a prompt of 128, on SmolLM2.

The model is already on disk, both compute in float32, and both are asked every 50 ms.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON
from benchmarks.race import through_daemon
from tests.checkpoints import smollm2
from tests.daemon import START_TIMEOUT, free_address, run_daemon, wait_for

STARTS = 3
PROMPT = list(range(1000, 1128))


def figures() -> Iterator[Figure]:
    folder, ours, theirs = smollm2(), [], []
    for _ in range(rounds(STARTS)):
        ours.append(_start_stepring(folder))
        theirs.append(start_vllm(folder))
    measure = "start to first token, vLLM / stepring"
    yield ratio(measure, ("vLLM", theirs), ("stepring", ours), "s", at_least=10)


def _start_stepring(folder: Path) -> float:
    started = time.perf_counter()
    with run_daemon(folder, wait=False, device="cpu", dtype="float32") as daemon:
        # After a failed connection gRPC would hold the next one back for up to half a second.
        socket_file = Path(daemon.address.removeprefix("unix:"))
        wait_for(lambda: socket_file.exists() or daemon.process.poll() is not None)
        daemon.client.wait_healthy(120)
        through_daemon(daemon.address)([PROMPT], 1)
        return time.perf_counter() - started


def start_vllm(folder: Path) -> float:
    """In eager mode, which is its quickest to start."""
    address = free_address()
    host, _, port = address.partition(":")
    flags = ["--host", host, "--port", port, "--dtype", "float32", "--enforce-eager"]
    body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        f"http://{address}/v1/completions", body, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers() -> bool:
        if server.poll() is not None:
            raise RuntimeError("vllm serve failed; its error is above")
        time.sleep(0.05)
        with contextlib.suppress(OSError), direct.open(request, timeout=START_TIMEOUT):
            return True
        return False

    started = time.perf_counter()
    server = subprocess.Popen(
        [VLLM_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags],
        env=os.environ
        | VLLM_ENVIRONMENT
        | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_LOGGING_LEVEL": "ERROR"},
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        wait_for(answers, START_TIMEOUT)
        seconds = time.perf_counter() - started
        server.terminate()
        server.wait(60)
        return seconds
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(60)
