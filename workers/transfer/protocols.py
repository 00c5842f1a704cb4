"""Whether Mooncake is installed, and which protocols it follows: it takes any name unchecked."""

import os
from pathlib import Path

import psutil

from stepring.v1.worker_pb2 import Findings

RDMA_DEVICES = Path("/sys/class/infiniband")

_ENGINES = ("engine", "libtransfer_engine")
# Builds for Ascend heed this variable from 0.3.12 on. One made from source has no version to ask.
_HEEDS_TCP = b"MC_FORCE_TCP is set"


def check(findings: Findings) -> None:
    if findings.spec.transfer.transport != "mooncake":
        return
    try:
        import workers.transfer.mooncake  # noqa: F401
    except ImportError as error:
        findings.problems.append(
            f"--kv-transport mooncake cannot import Mooncake: {error}. Install "
            "stepring[mooncake] or Mooncake's wheel for your device, and the system's "
            "libibverbs1 and librdmacm1"
        )
    else:
        choose(findings, loaded_libraries())


def loaded_libraries() -> list[Path]:
    return [Path(each.path) for each in psutil.Process().memory_maps()]


def choose(findings: Findings, libraries: list[Path]) -> None:
    """Fills in the spec's protocol if it is empty. Mooncake must be among the `libraries`."""
    transfer, obstacles = findings.spec.transfer, _obstacles(libraries)
    usable = [name for name in ("tcp", "ascend", "rdma") if name not in obstacles]
    transfer.mooncake_protocol = transfer.mooncake_protocol or (usable or ["tcp"])[0]
    if why := obstacles.get(transfer.mooncake_protocol):
        remedies = [*(f"--mooncake-protocol {name}" for name in usable), "--kv-transport grpc"]
        findings.problems.append(
            f"Mooncake would ignore --mooncake-protocol {transfer.mooncake_protocol}, since {why}. "
            f"Use {' or '.join(remedies)}"
        )


def _obstacles(libraries: list[Path]) -> dict[str, str]:
    found = {}
    if any("ascend_transport" in each.name for each in libraries):
        found["rdma"] = "this is its build for Ascend"
        engines = (each for each in libraries if each.name.partition(".")[0] in _ENGINES)
        if not any(_HEEDS_TCP in each.read_bytes() for each in engines):
            found["tcp"] = "its builds for Ascend before 0.3.12 always use Ascend's transport"
    else:
        found["ascend"] = "this is not its build for Ascend"
        if not any(RDMA_DEVICES.glob("*")):
            found["rdma"] = f"{RDMA_DEVICES} lists no RDMA device"
    if "MC_FORCE_TCP" in os.environ and "tcp" not in found:
        found = dict.fromkeys(("rdma", "ascend"), "MC_FORCE_TCP is set") | found
    return found
