"""Pins each worker to cores of its own, near its device.

Linux takes a page from the NUMA node of the core that first touches it, so a worker that is bound
before it loads has its host memory on that node too.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stepring.v1.worker_pb2 import Spec
from workers.errors import ConfigError
from workers.placement import Placement
from workers.platform.ascend import devices

SYS = Path("/sys")


def bind(spec: Spec, placement: Placement) -> None:
    """Only speed depends on it, so a failure is a warning."""
    if not spec.bind_cpus or (spec.device == "cpu" and placement.local_world_size == 1):
        return
    try:
        cores = choose_cores(spec, placement, os.sched_getaffinity(0))
        # Affinity belongs to a thread, and importing torch has started some.
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)
    except (OSError, ValueError, subprocess.SubprocessError, ConfigError) as error:
        print(f"warning: not bound to cores: {error}", file=sys.stderr)


def choose_cores(spec: Spec, placement: Placement, allowed: set[int]) -> list[int]:
    """This worker's part of `allowed`. Each worker works out the same division by itself."""
    if spec.device == "cpu":
        pools = [allowed] * placement.local_world_size
    else:
        find = devices.pci_addresses if spec.device == "npu" else _cuda_addresses
        addresses = find(spec.device_ids or range(placement.local_world_size))
        nearby = [_cpu_list(SYS / "bus/pci/devices" / at / "local_cpulist") for at in addresses]
        pools = [cores & allowed for cores in nearby]
    pool = pools[placement.local_rank]
    if not pool:
        raise ConfigError(f"this process may use no core near {spec.device} {placement.device_id}")
    sharers_before = pools[: placement.local_rank].count(pool)
    return share(sorted(pool, key=_place), sharers_before, pools.count(pool))


def share(cores: list[int], index: int, count: int) -> list[int]:
    """One of `count` even parts. With too few cores, neighbours have one in common."""
    start, end = (len(cores) * i // count for i in (index, index + 1))
    return cores[start : max(end, start + 1)]


def _place(cpu: int) -> tuple[list[str], int, int]:
    """Sorts a NUMA node's cores together, and a core's hardware threads side by side."""
    folder = SYS / f"devices/system/cpu/cpu{cpu}"
    siblings = folder / "topology/thread_siblings_list"
    core = min(_cpu_list(siblings)) if siblings.exists() else cpu
    return [node.name for node in folder.glob("node*")], core, cpu


def _cpu_list(file: Path) -> set[int]:
    """Reads the kernel's notation, such as 0-23,48-71."""
    spans = [span.split("-") for span in file.read_text().strip().split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _cuda_addresses(device_ids: Sequence[int]) -> list[str]:
    """The driver knows CUDA's order and CUDA_VISIBLE_DEVICES. Asking it makes no context."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
    addresses = []
    for device_id in device_ids:
        if status := (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(device), device_id)
            or driver.cuDeviceGetPCIBusId(address, len(address), device)
        ):
            raise ConfigError(f"CUDA error {status} when asked where GPU {device_id} is")
        addresses.append(address.value.decode().lower())
    return addresses
