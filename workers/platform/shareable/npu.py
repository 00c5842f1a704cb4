"""CANN's physical memory, which another process owns for the rank."""

import importlib
import select
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepring._shared.kept_names import KV, MEMORY_OWNER, WEIGHTS
from workers.errors import WorkerError
from workers.platform.ascend import acl, memory_owner
from workers.platform.shareable.base import Driver, Mapping
from workers.store import Store


class NpuDriver(Driver):
    def __init__(self, device: torch.device, store: Store) -> None:
        self._device = device
        torch.zeros(1, device=device)  # opens the device for this thread
        self.granularity = acl.granularity(device.index)
        fd = store.fd(MEMORY_OWNER)
        if fd is not None and _has_hung_up(fd):
            store.drop(MEMORY_OWNER, *store.names(KV), *store.names(WEIGHTS))
            raise WorkerError("the process that held this rank's weights and KV has ended")
        if fd is None:
            store.change({MEMORY_OWNER: (fd := memory_owner.start(device.index))})
        self._owner = fd

    def create(self, size: int) -> int:
        return memory_owner.create(self._owner, size)

    def map(self, fd: int, size: int) -> Mapping:
        return _NpuMapping(self._device, memory_owner.admit_this_process(fd), size)


class _NpuMapping(Mapping):
    def __init__(self, device: torch.device, shareable: int, size: int) -> None:
        self._device = device
        self._handle = acl.import_(shareable, device.index)
        self._address = acl.map_(self._handle, size)

    def tensor(self, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return tensor_at(
            self._address + offset, size, self._device, dtype, [size // dtype.itemsize], [1]
        )

    def close(self) -> None:
        torch.get_device_module("npu").synchronize()
        acl.unmap(self._address)
        acl.free(self._handle)


def tensor_at(
    address: int,
    size: int,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sequence[int],
    stride: Sequence[int],
    npu_format: int | None = None,
) -> Tensor:
    """It does not own the memory. torch_npu's own graph modes make their tensors in this way."""
    native = importlib.import_module("torch_npu")._C
    metadata: dict[str, Any] = {"dtype": dtype, "size": shape, "stride": stride}
    metadata["storage_offset"] = 0
    if npu_format is not None:
        metadata["npu_format"] = npu_format
    storage = native._construct_storage_from_data_pointer(address, device, size)
    tensor: Tensor = native._construct_NPU_Tensor_From_Storage_And_Metadata(metadata, storage)
    return tensor


def _has_hung_up(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLHUP)
    return bool(poll.poll(0))
