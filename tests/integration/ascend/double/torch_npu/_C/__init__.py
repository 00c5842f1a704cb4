import ctypes

import torch

from .. import _formats
from . import _distributed_c10d  # noqa: F401


class _NPUTaskGroupHandle:
    pass


def _construct_storage_from_data_pointer(address, device, size):
    assert device.type == "npu"
    memory = (ctypes.c_uint8 * size).from_address(address)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _construct_NPU_Tensor_From_Storage_And_Metadata(metadata, storage):
    storage.npu_format = metadata.get("npu_format", _formats.ND)
    layout = (metadata[name] for name in ("storage_offset", "size", "stride"))
    return torch.empty(0, dtype=metadata["dtype"]).set_(storage, *layout)
