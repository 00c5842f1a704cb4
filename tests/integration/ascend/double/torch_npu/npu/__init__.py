"""torch.npu, for four devices that are always in step with the host."""

import contextlib as _contextlib
import types as _types

import torch as _torch

from . import memory  # noqa: F401
from .graphs import NPUGraph, graph, graph_pool_handle  # noqa: F401

_TOTAL = 8 << 30
_current = 0
_opened = False
_stopped = False
_free = _TOTAL

config = _types.SimpleNamespace()


def is_available():
    return True


def is_initialized():
    return _opened


def _is_in_bad_fork():
    return False


def device_count():
    return 4


def get_soc_version():
    return 223  # an Atlas A2


def set_device(device):
    global _current, _opened
    _opened = True
    _current = device if isinstance(device, int) else _torch.device(device).index
    print(f"the current NPU is {_current}", flush=True)  # for the tests to find in a daemon's log


def stop_device(device_id):
    global _stopped
    _stopped = True
    print(f"NPU {device_id} is stopped", flush=True)
    return 0


def restart_device(device_id):
    global _stopped
    _stopped = False
    print(f"NPU {device_id} is restarted", flush=True)


def current_device():
    return _current


def get_device_properties(device_name=None):
    return _types.SimpleNamespace(total_memory=_TOTAL)


def mem_get_info(device=None):
    # vllm-ascend asserts that loading a model has taken some memory.
    global _free
    _free -= 4096
    return _free, _TOTAL


def memory_stats(device=None):
    return {}


def memory_reserved(device=None):
    return 0


def max_memory_allocated(device=None):
    return 0


def reset_peak_memory_stats(device=None):
    pass


def empty_cache():
    pass


def synchronize(device=None):
    pass


def manual_seed_all(seed):
    pass


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        pass


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


def current_stream(device=None):
    return Stream()


def default_stream(device=None):
    return Stream()


def stream(stream):
    return _contextlib.nullcontext()


# vllm-ascend names it in annotations. Its own graphs cannot be captured here.
class ExternalEvent:
    pass
