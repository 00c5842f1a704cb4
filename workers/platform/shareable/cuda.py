"""CUDA's virtual memory management. The driver counts an exported descriptor as a reference."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

from workers.errors import OutOfMemoryError
from workers.platform import cuda
from workers.platform.shareable.base import Driver, Mapping

# From cuda.h
_PINNED = _POSIX_FILE_DESCRIPTOR = _ON_DEVICE = _RECOMMENDED = _PORTABLE = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", _Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", ctypes.c_ubyte * 8),
    )


class _AccessDesc(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class CudaDriver(Driver):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        torch.zeros(1, device=device)  # makes torch's context this thread's
        self._location = _Location(_ON_DEVICE, device.index)
        self._prop = _AllocationProp(_PINNED, _POSIX_FILE_DESCRIPTOR, self._location)
        granularity = c_size_t()
        _call("cuMemGetAllocationGranularity", byref(granularity), byref(self._prop), _RECOMMENDED)
        self.granularity = granularity.value

    def create(self, size: int) -> int:
        handle, fd = c_uint64(), c_int()
        _call("cuMemCreate", byref(handle), c_size_t(size), byref(self._prop), _NO_FLAGS)
        try:
            _call(
                "cuMemExportToShareableHandle", byref(fd), handle, _POSIX_FILE_DESCRIPTOR, _NO_FLAGS
            )
        finally:
            _call("cuMemRelease", handle)
        return fd.value

    def map(self, fd: int, size: int) -> Mapping:
        handle, address, length, zero = c_uint64(), c_uint64(), c_size_t(size), c_size_t(0)
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _POSIX_FILE_DESCRIPTOR)
        try:
            _call("cuMemAddressReserve", byref(address), length, zero, c_uint64(0), _NO_FLAGS)
            _call("cuMemMap", address, length, zero, handle, _NO_FLAGS)
        finally:
            _call("cuMemRelease", handle)
        access = _AccessDesc(self._location, _READ_WRITE)
        _call("cuMemSetAccess", address, length, byref(access), c_size_t(1))
        return _CudaMapping(self._device, address.value, size)


class _CudaMapping(Mapping):
    def __init__(self, device: torch.device, address: int, size: int) -> None:
        self._device, self._address, self._size = device, address, size

    def tensor(self, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return torch.as_tensor(_Span(self._address + offset, size), device=self._device).view(dtype)

    def close(self) -> None:
        torch.get_device_module("cuda").synchronize()
        for name in ("cuMemUnmap", "cuMemAddressFree"):
            _call(name, c_uint64(self._address), c_size_t(self._size))


class _Span:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def pin(address: int, size: int) -> None:
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _PORTABLE)


def _call(name: str, *arguments: object) -> None:
    driver = ctypes.CDLL(cuda.LIBRARY)
    if status := getattr(driver, name)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorName(status, byref(text))
        kind = OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA driver error: {name} gave {(text.value or b'%d' % status).decode()}")
