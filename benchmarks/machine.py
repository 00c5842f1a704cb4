"""The hardware and the software that the benchmarks run on, and where the peers are."""

import os
import platform
import re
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
PEER_PACKAGES = (
    (VLLM_PYTHON, "vllm", "vllm"),
    (VLLM_PYTHON, "vllm's torch", "torch"),
    (TOOLS_PYTHON, "llama-cpp-python", "llama-cpp-python"),
)
VECTOR_EXTENSIONS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")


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
        "commit": _commit(),
        "linux": platform.release(),
        "python": platform.python_version(),
    }
    for name in "stepring", "torch", "transformers", "grpcio", "pyzmq":
        found[name] = metadata.version(name)
    for python, label, name in PEER_PACKAGES:
        path = [str(each) for each in python.parents[1].glob("lib/python3*/site-packages")]
        for each in metadata.distributions(name=name, path=path):
            found[label] = each.version
    return found


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=60).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"
