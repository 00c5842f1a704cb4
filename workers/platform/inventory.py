"""Describes this machine's drivers and devices, for people."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from workers.platform import ascend, cuda
from workers.platform.ascend import devices as ascend_devices

NVIDIA_VERSION = Path("/proc/driver/nvidia/version")
# By the start of a PCI device's vendor and class. Huawei's other classes are no NPUs.
CARDS = {
    ("0x10de", "0x03"): "an NVIDIA GPU, but torch cannot use it. Install NVIDIA's driver and a "
    "CUDA build of torch",
    ("0x19e5", "0x12"): "an Ascend NPU, but no driver for it. Install the driver and firmware",
}


def drivers() -> Iterator[str]:
    for name, path, pattern in (
        ("NVIDIA", NVIDIA_VERSION, r"\s(\d+\.[\d.]+)\s"),
        ("Ascend", ascend_devices.DRIVER / "version.info", r"(?im)^version=(\S+)"),
    ):
        if os.access(path, os.R_OK):
            found = re.search(pattern, path.read_text(errors="replace"))
            yield f"{name} {found[1] if found else 'of an unknown version'}"
    home = os.environ.get("ASCEND_HOME_PATH")
    if home and (found := re.search(r"(?:cann-|/)(\d+\.\d[\w.-]*)$", os.path.realpath(home))):
        yield f"CANN {found[1]}"


def devices(device: str) -> str:
    """Of a kind that has passed its check. None of them is opened."""
    if device == "cpu":
        return f"cpu, with {torch.backends.cpu.get_cpu_capability()}"
    if device == "npu":
        ascend.load()
    return f"{device}, {torch.get_device_module(device).device_count()} visible"


def unused_cards() -> Iterator[str]:
    kinds = {
        ((each / "vendor").read_text()[:6], (each / "class").read_text()[:4])
        for each in cuda.PCI.glob("*")
    }
    for kind in sorted(kinds & CARDS.keys()):
        yield (
            f"this machine has {CARDS[kind]}; in a container, pass the devices in. If the CPU is "
            "meant, give --device cpu"
        )
