"""Picks the backend. Each is imported only once chosen, as it may need other packages."""

import pkgutil
from importlib.util import find_spec

from stepring.v1.worker_pb2 import Findings
from workers.backends.base import Backend
from workers.errors import ConfigError

BUILT_IN = {
    "torch": "workers.backends.torch:TorchBackend",
    "vllm": "workers.backends.vllm:VllmBackend",
}


def default_for(device: str) -> str:
    return "vllm" if device == "npu" and find_spec("vllm_ascend") else "torch"


def find(name: str) -> type[Backend]:
    """`name` is a built-in backend's, or `module:Class`."""
    try:
        backend: type[Backend] = pkgutil.resolve_name(BUILT_IN.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"backend {name!r} cannot be imported: {error}") from error
    return backend


def choose(findings: Findings) -> None:
    findings.spec.backend = findings.spec.backend or default_for(findings.spec.device)


def check(findings: Findings) -> None:
    choose(findings)
    # On a device stack that is broken, a backend would only fail less clearly.
    if not findings.problems:
        find(findings.spec.backend).check(findings)
