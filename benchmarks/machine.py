"""The hardware and the software that the benchmarks run on, and where the peers are."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from ctypes.util import find_library
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
# Everything inherits these, so `taskset` chooses the cores for all contenders alike.
CORES = sorted(os.sched_getaffinity(0))
VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"
NEWEST_VLLM_PYTHON = ROOT / ".venv-vllm-newest/bin/python"
TOOLS_PYTHON = ROOT / ".venv-bench/bin/python"
VLLM_OFF_THE_NETWORK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
VLLM_ENVIRONMENT = VLLM_OFF_THE_NETWORK | {
    "OMP_NUM_THREADS": str(len(CORES)),
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
}
PEER_PACKAGES = (
    (VLLM_PYTHON, "vllm", "vllm"),
    (VLLM_PYTHON, "vllm's torch", "torch"),
    (NEWEST_VLLM_PYTHON, "newest vllm", "vllm"),
    (NEWEST_VLLM_PYTHON, "newest vllm's torch", "torch"),
    (TOOLS_PYTHON, "llama-cpp-python", "llama-cpp-python"),
)
TCMALLOC = find_library("tcmalloc_minimal")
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


def versions(*packages: str) -> dict[str, str]:
    """Of this Python's environment. A package that it lacks is left out."""
    found = {
        "commit": commit(ROOT),
        "linux": platform.release(),
        "python": platform.python_version(),
    }
    for name in "stepring", "torch", "transformers", "grpcio", "pyzmq", *packages:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def peer_versions() -> dict[str, str]:
    found = {"baseline": commit(checkout)} if (checkout := baseline()) else {}
    for python, label, name in PEER_PACKAGES:
        if version := version_in(python, name):
            found[label] = version
    return found | {"tcmalloc for the newest vllm": "yes" if TCMALLOC else "no"}


def version_in(python: Path, package: str) -> str | None:
    path = [str(each) for each in python.parents[1].glob("lib/python3*/site-packages")]
    return next((each.version for each in metadata.distributions(name=package, path=path)), None)


def vllm_name(python: Path) -> str:
    """With its release, as in "vLLM 0.23"."""
    if not (version := version_in(python, "vllm")):
        raise RuntimeError(f"{python.parents[1]} has no vLLM; `make bench` installs it")
    return "vLLM " + ".".join(version.split(".")[:2])


def baseline() -> Path | None:
    """Another checkout of stepring, if this run is to race one."""
    return Path(folder) if (folder := os.environ.get("BENCH_BASELINE")) else None


def commit(checkout: Path) -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, cwd=checkout, text=True, timeout=60).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"
