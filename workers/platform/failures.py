"""Tells what kind of failure an exception is, which decides how the daemon recovers."""

import errno
import re

import torch

from stepring._shared.transient import is_transient
from stepring.v1.worker_pb2 import Failure
from workers.errors import WorkerError
from workers.platform import ascend

# torch raises most of these as a plain RuntimeError. The first match counts.
_FAILURE_TEXTS = (
    (Failure.KIND_OUT_OF_MEMORY, r"DefaultCPUAllocator|bad_alloc|out of memory|_ALLOC_FAILED"),
    (Failure.KIND_DEVICE, r"CUDA (driver )?error|CUBLAS_STATUS|cuDNN error|ncclUnhandledCudaError"),
    (Failure.KIND_NETWORK, r"NCCL (error|communicator)|nccl\w+Error|\bgloo/|Gloo connect"),
)


def failure_kind(error: BaseException) -> Failure.Kind.ValueType:
    if isinstance(error, WorkerError):
        # Whoever raised it may not know that the cause was a failing disk, or a port in use.
        may_pass = error.kind == Failure.KIND_CONFIG and is_transient(error)
        return Failure.KIND_UNSPECIFIED if may_pass else error.kind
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
