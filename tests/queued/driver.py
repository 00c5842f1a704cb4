"""The doubled GPU's driver, which can share memory between processes."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from tests.queued.memory import mark


@cache
def library():
    """Its name, by which this process and its forks can open it."""
    name, source = "libcuda-double.so", Path(__file__).with_name("libcuda.c")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", f"{folder}/{name}"]
        subprocess.run(["cc", *flags, source], check=True, timeout=60)
        ctypes.CDLL(f"{folder}/{name}")
    return name


def from_interface(span):
    """As torch takes an object's __cuda_array_interface__: without a copy."""
    interface = span.__cuda_array_interface__
    assert interface["typestr"] == "|u1"
    [size], (address, _) = interface["shape"], interface["data"]
    memory = (ctypes.c_uint8 * size).from_address(address)
    return mark(torch.frombuffer(memory, dtype=torch.uint8), "device")
