"""A tensor as bytes and a layout, so that it can be laid over other bytes."""

import importlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from workers.platform.shareable import npu

# From here on, a storage is worth sparing a second copy of.
LARGE_BYTES = 64 << 10
_PLAIN_NPU_FORMATS = (0, 2, 30)  # NCHW, ND and NCDHW, which lie as their strides say

Layout = list[Any]  # JSON


def has_storage(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or is_lazy(tensor) or tensor.is_quantized) and (
        tensor.layout == torch.strided
    )


def identity(tensor: Tensor) -> int:
    """Of its storage, while that lives."""
    return int(tensor.untyped_storage()._cdata)


def size_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def by_storage(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Tied tensors and views come together, under the first of their paths."""
    groups: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for path, tensor in tensors.items():
        groups[identity(tensor)][path] = tensor
    return {next(iter(group)): group for group in groups.values()}


class Storages:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._home = torch.empty(0, device=device).device
        self._torch_npu = importlib.import_module("torch_npu") if device.type == "npu" else None

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device == self._home and not hasattr(tensor, "_vllm_is_uva_offloaded")

    def layout(self, tensor: Tensor) -> Layout:
        dtype = str(tensor.dtype).removeprefix("torch.")
        form = None
        if self._torch_npu and self.is_on_device(tensor):
            form = int(self._torch_npu.get_npu_format(tensor))
        return [dtype, list(tensor.shape), list(tensor.stride()), tensor.storage_offset(), form]

    def bytes_of(self, tensor: Tensor) -> Tensor:
        """Its whole storage. On an NPU, it does not keep that alive."""
        storage = tensor.untyped_storage()
        if self._torch_npu and self.is_on_device(tensor):
            size = storage.nbytes()
            return npu.tensor_at(storage.data_ptr(), size, self.device, torch.uint8, [size], [1])
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)

    def over(self, memory: Tensor, layout: Layout) -> Tensor:
        """`memory` is the whole of its storage."""
        name, shape, stride, offset, form = layout
        dtype = getattr(torch, name)
        if form is None:
            empty = torch.empty(0, dtype=dtype, device=memory.device)
            return empty.set_(memory.untyped_storage(), offset, shape, stride)
        address, size = memory.data_ptr(), len(memory)
        if form in _PLAIN_NPU_FORMATS and (offset or not _is_dense(shape, stride)):
            flat = npu.tensor_at(address, size, self.device, dtype, [size // dtype.itemsize], [1])
            return flat.as_strided(shape, stride, offset)
        return npu.tensor_at(address, size, self.device, dtype, shape, stride, form)

    def can_move(self, tensor: Tensor) -> bool:
        """Whether `over` would give the same tensor."""
        layout = _, shape, stride, offset, form = self.layout(tensor)
        if form is None or form in _PLAIN_NPU_FORMATS:
            return True
        # The tiles of a format such as NZ follow from the shape that the tensor was cast in.
        assert self._torch_npu
        elements = self._torch_npu.get_storage_size
        is_as_cast = not offset and _is_dense(shape, stride) and tensor._base is None
        return is_as_cast and elements(self.over(self.bytes_of(tensor), layout)) == elements(tensor)


def _is_dense(shape: list[int], stride: list[int]) -> bool:
    return torch.empty_strided(shape, stride, device="meta").is_contiguous()
