"""The hardware and the software that the benchmarks run on, and where the peers are."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
# Everything inherits these, so `taskset` chooses the cores for all contenders alike.
CORES = sorted(os.sched_getaffinity(0))
VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"
TOOLS_PYTHON = ROOT / ".venv-bench/bin/python"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": str(len(CORES)),
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
}
VECTOR_EXTENSIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")


def llama_server() -> str | None:
    """The one that `make bench` installs, or else the one on PATH."""
    return shutil.which(ROOT / ".venv-llama/bin/llama-server") or shutil.which("llama-server")


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo").read_text()
    model, flags = re.search(r"model name\s*: (.*)", info), set(info.split())
    return {
        "cpu": model[1] if model else platform.machine(),
        "extensions": " ".join(name for name in VECTOR_EXTENSIONS if name in flags),
        "cores": len(CORES),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "virtual": "yes" if "hypervisor" in flags else "no",
    }


def versions() -> dict[str, str]:
    found = {
        "commit": _output("git", "describe", "--always", "--dirty").strip() or "unknown",
        "linux": platform.release(),
        "python": platform.python_version(),
    }
    for name in "stepring", "torch", "transformers", "grpcio", "pyzmq":
        found[name] = metadata.version(name)
    path = [str(each) for each in VLLM_PYTHON.parents[1].glob("lib/python3*/site-packages")]
    for label, name in ("vllm", "vllm"), ("vllm's torch", "torch"):
        for each in metadata.distributions(name=name, path=path):
            found[label] = each.version
    server = llama_server()
    if server and (version := re.search(r"version: (.*)", _output(server, "--version"))):
        found["llama.cpp"] = version[1]
    return found


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout + done.stderr
