"""Which memory a tensor is in. All are really the host's, and a mark on the storage tells."""

import math

from torch import Tensor

POISON_INTEGER = 3  # a valid token, so that a race shows as wrong output and not as a crash


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def on_device(tensor):
    return getattr(tensor.untyped_storage(), "place", None) == "device"


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "place", None) == "pinned"


def mark(result, place):
    for tensor in tensors_in(result):
        tensor.untyped_storage().place = place
    return result


def poison(tensor):
    return tensor.fill_(math.nan if tensor.is_floating_point() else POISON_INTEGER)
