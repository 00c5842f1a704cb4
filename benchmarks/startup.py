"""From the start of a server's process to the first token of a prompt of 128, on SmolLM2.

`stepring serve` and its gateway start together, against `vllm serve`. The model is already on disk,
both compute in float32, and both get the same HTTP request every 50 ms.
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
from typing import Any

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_PYTHON, vllm_name
from tests.checkpoints import smollm2
from tests.daemon import COMMAND, START_TIMEOUT, environment, free_address, run_daemon, wait_for

STARTS = 3
PROMPT = list(range(1000, 1128))


def figures() -> Iterator[Figure]:
    folder, ours, theirs = smollm2(), [], []
    for _ in range(rounds(STARTS)):
        ours.append(_start_stepring(folder))
        theirs.append(start_vllm(folder))
    measure = "start to first token, vLLM / stepring"
    yield ratio(measure, (vllm_name(VLLM_PYTHON), theirs), ("stepring", ours), "s", at_least=10)


def _start_stepring(folder: Path) -> float:
    started, address = time.perf_counter(), free_address()
    with run_daemon(folder, wait=False, device="cpu", dtype="float32") as daemon:
        command = [*COMMAND, "gateway", "--target", daemon.address, "--listen", address]
        return _first_token(command, environment(), address, folder) - started


def start_vllm(folder: Path) -> float:
    """In eager mode, which is its quickest to start."""
    started, address = time.perf_counter(), free_address()
    host, _, port = address.partition(":")
    flags = ["--host", host, "--port", port, "--dtype", "float32", "--enforce-eager"]
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
    quiet = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    return _first_token(command, os.environ | VLLM_ENVIRONMENT | quiet, address, folder) - started


def _first_token(command: list[Any], env: dict[str, str], address: str, folder: Path) -> float:
    """The time at which the command's server had answered."""
    body = json.dumps({"model": str(folder), "prompt": PROMPT, "max_tokens": 1}).encode()
    request = urllib.request.Request(
        f"http://{address}/v1/completions", body, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answers() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"{command} failed; its error is above")
        time.sleep(0.05)
        with contextlib.suppress(OSError), direct.open(request, timeout=START_TIMEOUT):
            return True
        return False

    server = subprocess.Popen(command, env=env, stdout=sys.stderr, start_new_session=True)
    try:
        wait_for(answers, START_TIMEOUT)
        answered = time.perf_counter()
        server.terminate()
        server.wait(60)
        return answered
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(60)
