"""Finds out whether a device's memory can outlive the process that uses it."""

import os

import torch

from workers.platform.shareable.base import Driver
from workers.platform.shareable.cuda import CudaDriver
from workers.platform.shareable.host import HostDriver
from workers.platform.shareable.npu import NpuDriver
from workers.store import Store

_PATTERN = torch.arange(1, 129, dtype=torch.uint8)


def open_driver(device: torch.device, store: Store) -> Driver:
    if device.type == "npu":
        return NpuDriver(device, store)
    return CudaDriver(device) if device.type == "cuda" else HostDriver()


def try_out(driver: Driver) -> None:
    """Raises unless what a kernel wrote is there after a time when only a descriptor held it."""
    fd, size = driver.create(driver.granularity), len(_PATTERN)
    try:
        first = driver.map(fd, driver.granularity)
        first.tensor(0, size).copy_(_PATTERN).add_(1)
        first.close()
        second = driver.map(fd, driver.granularity)
        found = second.tensor(0, size).cpu().clone()
        second.close()
    finally:
        os.close(fd)
    if not torch.equal(found, _PATTERN + 1):
        raise RuntimeError("memory that was mapped again had lost its contents")
