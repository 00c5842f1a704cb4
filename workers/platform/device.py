"""This process's device: selecting it, waiting for it, stopping it, and its free memory."""

import os

import torch

from workers.platform import ascend, cpu, memory
from workers.platform.ascend import recovery

# Enough to load weights and reshard KV. More would take turns with the thread that feeds a device.
ACCELERATOR_THREADS = 4


def select(device: str, device_id: int, local_workers: int = 1) -> torch.device:
    """Makes the device this process's own, with one worker's share of the cores."""
    if not os.environ.get("OMP_NUM_THREADS"):
        cores = cpu.usable_cores(workers=local_workers)
        torch.set_num_threads(cores if device == "cpu" else min(cores, ACCELERATOR_THREADS))
    if device == "cpu":
        # oneDNN and torch each keep a kernel for every batch size that they meet. At their default
        # of 1024 that holds gigabytes of heap, and making a kernel anew takes about a millisecond.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")
        return torch.device("cpu")
    if device == "npu":
        ascend.load()
    torch.get_device_module(device).set_device(device_id)
    return torch.device(device, device_id)


def set_device(device: str, device_id: int) -> None:
    """Each thread has a current device of its own."""
    if device != "cpu":
        torch.get_device_module(device).set_device(device_id)


def synchronize(device: str) -> None:
    """Waits for the kernels that this thread has queued."""
    if device != "cpu":
        torch.get_device_module(device).current_stream().synchronize()


def is_open(device: str) -> bool:
    """Whether this process has started the device's runtime, which no fork of it could use."""
    module = getattr(torch, device, None)
    return device != "cpu" and module is not None and bool(module.is_initialized())


def stop(device: str, device_id: int) -> bool:
    """Aborts the kernels that are queued or running. Returns False if the device cannot."""
    if device == "npu":
        recovery.stop(device_id)
    return device == "npu"


def restart(device_id: int) -> None:
    """Follows a `stop` that returned True."""
    recovery.restart(device_id)


def release_cached(device: torch.device) -> None:
    """Hands the memory that torch's allocator holds in reserve back to the driver."""
    if device.type != "cpu":
        torch.get_device_module(device.type).empty_cache()


def memory_info(device: torch.device) -> tuple[int, int]:
    """The bytes that are free, and those that --memory-fraction is a share of."""
    if device.type == "cpu":
        available = memory.available_host_bytes()
        return available, available
    release_cached(device)
    free, total = torch.get_device_module(device.type).mem_get_info(device.index)
    return free, total
