"""The calls of acl_rt.h that share an NPU's physical memory between processes."""

import ctypes
from ctypes import byref, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

from workers.errors import OutOfMemoryError

LIBRARY = "libascendcl.so"

_HANDLE_TYPE_NONE = _ALLOCATION_PINNED = 0
_LOCATION_DEVICE = _GRANULARITY_RECOMMENDED = 1
_HBM_MEM_HUGE = 4
_HOST_REG_PINNED = 0x10000000
_MEMORY_ALLOCATION_FAILED = 207001
_NO_FLAGS = c_uint64(0)
_HUGE_PAGES = c_uint64(1)


class _PhysicalMemProp(ctypes.Structure):
    _fields_ = (
        ("handleType", c_int),
        ("allocationType", c_int),
        ("memAttr", c_int),
        ("location_id", c_uint32),
        ("location_type", c_int),
        ("reserve", c_uint64),
    )


def open_device(device_id: int) -> None:
    """For a process without torch_npu."""
    _call("aclInit", None)
    _call("aclrtSetDevice", device_id)


def granularity(device_id: int) -> int:
    size, prop = c_size_t(), _prop(device_id)
    _call("aclrtMemGetAllocationGranularity", byref(prop), _GRANULARITY_RECOMMENDED, byref(size))
    return size.value


def allocate(device_id: int, size: int) -> int:
    handle, prop = c_void_p(), _prop(device_id)
    _call("aclrtMallocPhysical", byref(handle), c_size_t(size), byref(prop), _NO_FLAGS)
    return handle.value or 0


def export(handle: int) -> int:
    """Once for each handle. Only the processes that have been admitted can import it."""
    shareable = c_uint64()
    arguments = c_void_p(handle), _HANDLE_TYPE_NONE, _NO_FLAGS, byref(shareable)
    _call("aclrtMemExportToShareableHandle", *arguments)
    return shareable.value


def own_pid() -> int:
    """As the driver knows it, which is the host's in a container."""
    pid = c_int32()
    _call("aclrtDeviceGetBareTgid", byref(pid))
    return pid.value


def admit(shareable: int, pid: int) -> None:
    _call("aclrtMemSetPidToShareableHandle", c_uint64(shareable), byref(c_int32(pid)), c_size_t(1))


def import_(shareable: int, device_id: int) -> int:
    handle = c_void_p()
    _call("aclrtMemImportFromShareableHandle", c_uint64(shareable), device_id, byref(handle))
    return handle.value or 0


def map_(handle: int, size: int) -> int:
    address, length, zero = c_void_p(), c_size_t(size), c_size_t(0)
    _call("aclrtReserveMemAddress", byref(address), length, zero, None, _HUGE_PAGES)
    _call("aclrtMapMem", address, length, zero, c_void_p(handle), _NO_FLAGS)
    return address.value or 0


def unmap(address: int) -> None:
    for name in ("aclrtUnmapMem", "aclrtReleaseMemAddress"):
        _call(name, c_void_p(address))


def free(handle: int) -> None:
    _call("aclrtFreePhysical", c_void_p(handle))


def pin(address: int, size: int) -> None:
    _call("aclrtHostRegisterV2", c_void_p(address), c_uint64(size), _HOST_REG_PINNED)


def _prop(device_id: int) -> _PhysicalMemProp:
    return _PhysicalMemProp(
        _HANDLE_TYPE_NONE, _ALLOCATION_PINNED, _HBM_MEM_HUGE, device_id, _LOCATION_DEVICE
    )


def _call(name: str, *arguments: object) -> None:
    if code := getattr(ctypes.CDLL(LIBRARY), name)(*arguments):
        kind = OutOfMemoryError if code == _MEMORY_ALLOCATION_FAILED else RuntimeError
        raise kind(f"NPU function error: {name}, error code is {code}")
