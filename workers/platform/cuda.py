"""Whether this machine has NVIDIA GPUs to offer, and if torch finds none, whose doing that is."""

import ctypes
import os
import re
from pathlib import Path

import torch

from stepring.v1.worker_pb2 import Findings

LIBRARY = "libcuda.so.1"
DEV = Path("/dev")
PCI = Path("/sys/bus/pci/devices")
VISIBLE = "CUDA_VISIBLE_DEVICES"

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # of CUresult


def present() -> bool:
    """Also if the driver is down, since nobody wants a GPU's load served on the cpu."""
    return torch.cuda.is_available() or bool(_driver_fault())


def check(findings: Findings) -> None:
    if torch.cuda.is_available():
        count = torch.cuda.device_count()
        findings.problems.extend(
            f"cuda device {device_id} is absent: the visible ones are 0 to {count - 1}. "
            f"Change --device-ids, --tp or {VISIBLE}"
            for device_id in findings.spec.device_ids
            if device_id >= count
        )
    elif not _is_built():
        findings.problems.append(
            f"device cuda is absent: torch {torch.__version__} was built without CUDA. "
            "Install a CUDA build of torch, or use --device cpu"
        )
    elif fault := _driver_fault():
        findings.faults.append(f"NVIDIA's driver is installed, but {fault}, or use --device cpu")
    else:
        findings.problems.append(
            "device cuda is absent: torch finds no GPU. "
            f"Check nvidia-smi and {VISIBLE}, or use --device cpu"
        )


def _driver_fault() -> str:
    """Why torch finds no GPU. Empty if there is none, or the user has hidden them all."""
    visible = os.environ.get(VISIBLE)
    if not _is_built() or (visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible)):
        return ""
    try:
        driver = ctypes.CDLL(LIBRARY)
    except OSError:
        return ""
    status = driver.cuInit(0)
    missing = [str(DEV / name) for name in ("nvidiactl", "nvidia-uvm") if not (DEV / name).exists()]
    # A driver whose kernel module is not loaded also says that there is no device.
    has_none = not _on_the_bus() or (visible is not None and not missing)
    if status == _STUB_LIBRARY or (status == _NO_DEVICE and has_none):
        return ""
    if status == 0:
        return f"torch {torch.__version__} cannot use it. Install a torch for this driver's CUDA"
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    error = f"it fails with {name.value.decode() if name.value else status}"
    if missing:
        return (
            f"{error}, and there is no {' or '.join(missing)}. Run `nvidia-modprobe -u -c 0` and "
            "`nvidia-smi` as root, as stepring-nvidia.service does"
        )
    return f"{error}. See what nvidia-smi says"


def _is_built() -> bool:
    return bool(torch.backends.cuda.is_built())  # type: ignore[no-untyped-call]


def _on_the_bus() -> bool:
    return any(
        (each / "vendor").read_text().startswith(_NVIDIA)
        and (each / "class").read_text().startswith(_DISPLAY_CLASS)
        for each in PCI.glob("*")
    )
