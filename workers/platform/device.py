"""All that differs between cpu, cuda and npu."""

import errno
import math
import mmap
import os
import re
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike

from stepring.v1.worker_pb2 import Failure, Findings
from workers.errors import WorkerError
from workers.platform import ascend, cuda, memory
from workers.platform.ascend import recovery

COLLECTIVES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# Enough to load weights and regroup KV. More would take turns with the thread that feeds a device.
ACCELERATOR_THREADS = 4

# torch raises most of these as a plain RuntimeError. The first match counts.
_FAILURE_TEXTS = (
    (Failure.KIND_OUT_OF_MEMORY, r"DefaultCPUAllocator|bad_alloc|out of memory|_ALLOC_FAILED"),
    (Failure.KIND_DEVICE, r"CUDA (driver )?error|CUBLAS_STATUS|cuDNN error|ncclUnhandledCudaError"),
    (Failure.KIND_NETWORK, r"NCCL (error|communicator)|nccl\w+Error|\bgloo/|Gloo connect"),
)


def check(findings: Findings) -> None:
    """Chooses the spec's device if it is empty, and adds what keeps it from being used."""
    spec = findings.spec
    if not spec.device:
        spec.device = "npu" if ascend.present() else "cuda" if cuda.present() else "cpu"
    if spec.device == "npu":
        ascend.check(findings)
    elif spec.device == "cuda":
        cuda.check(findings)
    elif spec.device != "cpu":
        findings.problems.append(f"there is no device {spec.device!r}: use cpu, cuda or npu")


def select(device: str, device_id: int, local_workers: int = 1) -> torch.device:
    """Makes the device this process's own, with one worker's share of the cores."""
    if not os.environ.get("OMP_NUM_THREADS"):
        cores = memory.usable_cores(workers=local_workers)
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


def adopt(device: str, device_id: int) -> None:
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


def memory_info(device: torch.device) -> tuple[int, int]:
    """The bytes that are free, and those that --memory-fraction is a share of."""
    if device.type == "cpu":
        available = memory.available_host_bytes()
        return available, available
    module = torch.get_device_module(device.type)
    module.empty_cache()
    free, total = module.mem_get_info(device.index)
    return free, total


def buffer(device: torch.device, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Uninitialised. On the cpu, a page takes memory only once it has been written."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size == 0:
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))


def host_slabs(device: str, size: int) -> list[torch.Tensor]:
    """`size` bytes on the host in all, pinned if an accelerator copies to and from them."""
    if device == "cpu":
        return [buffer(torch.device("cpu"), [size], torch.uint8)]
    # torch and torch_npu round each pinned allocation up to a power of two.
    powers = (1 << bit for bit in reversed(range(size.bit_length())) if size >> bit & 1)
    return [torch.empty(power, dtype=torch.uint8, pin_memory=True) for power in powers]


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> torch.Tensor:
    """Queues a copy to the device and does not wait. On the cpu, it may share `values`."""
    return staged(torch.from_numpy(np.ascontiguousarray(values, dtype)), device)


def staged(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`upload` for a tensor on the host, which is not pinned."""
    if device.type == "cpu":
        return tensor
    # A copy from pageable memory would wait for the stream. torch keeps a pool of pinned buffers,
    # and hands this one out again only after an event that it records behind the copy.
    return tensor.pin_memory().to(device, non_blocking=True)


def failure_kind(error: BaseException) -> Failure.Kind.ValueType:
    if isinstance(error, WorkerError):
        return error.kind
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return Failure.KIND_OUT_OF_MEMORY
    if kind := ascend.failure_kind(error):
        return kind
    if isinstance(error, RuntimeError):
        for kind, pattern in _FAILURE_TEXTS:
            if re.search(pattern, str(error)):
                return kind
    if isinstance(error, torch.distributed.DistError):
        return Failure.KIND_NETWORK
    return Failure.KIND_UNSPECIFIED
