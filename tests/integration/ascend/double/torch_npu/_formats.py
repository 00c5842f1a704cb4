"""A storage's format is a note on it. NZ takes the room of whole tiles, but is not reordered."""

import math

import torch

ND, NZ = 2, 29


def _tiled(shape, itemsize):
    *batch, rows, columns = shape
    return math.prod(batch) * (rows + -rows % 16) * (columns + -columns % (32 // itemsize))


def get_npu_format(input):
    return getattr(input.untyped_storage(), "npu_format", ND)


def get_storage_size(input):
    is_tiled = get_npu_format(input) == NZ
    return _tiled(input.shape, input.itemsize) if is_tiled else input.numel()


def npu_format_cast(input, acl_format):
    assert acl_format in (ND, NZ)
    if get_npu_format(input) == acl_format:
        return input
    size = _tiled(input.shape, input.itemsize) if acl_format == NZ else input.numel()
    storage = torch.zeros(size, dtype=input.dtype, device=input.device).untyped_storage()
    storage.npu_format = acl_format
    return input.new_empty(0).set_(storage, 0, input.shape).copy_(input.detach())
