"""Stands in for a GPU. A `cuda` tensor is a CPU tensor whose storage is marked.

It counts each time that the host would wait for the device, refuses to mix the two memories, and
has graphs and a paged attention kernel with the limits of the real ones.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.graphs import Recording

CUDA = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_TO_HOST = {"tolist", "item", "cpu", "__bool__", "__int__", "__float__", "__index__", "equal"}
_SIZED_BY_VALUES = {"nonzero", "bincount", "unique", "masked_select", "repeat_interleave"}
_FROM_LISTS = {"tensor", "as_tensor", "new_tensor"}


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def _put(result, place):
    for each in tree_leaves(result):
        if isinstance(each, Tensor):
            each.untyped_storage().place = place
    return result


class Gpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.events = []  # "launch", "wait", "replay", and "paged" for a call outside a graph
        self.graphs = []  # those that hold memory
        self.capturing = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        on_device = any(_place(each) == "device" for each in tensors)
        if name == "__get__" and on_device:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if name == "to":
            return self._to(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _put(func(*args, **kwargs), "pinned")
        if name != "device" and torch.device(kwargs.get("device") or _CPU).type == "cuda":
            kwargs["device"], on_device = _CPU, True
        if not on_device:
            return func(*args, **kwargs)

        assert name != "numpy", "numpy cannot read the device's memory"
        mixed = any(_place(each) != "device" and each.dim() for each in tensors)
        assert not mixed or name in ("copy_", "__getitem__"), f"{name} mixes host and device"
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        slow_index = any(
            isinstance(each, list) or getattr(each, "dtype", None) == torch.bool
            for each in (index if isinstance(index, tuple) else [index])
        )
        if name == "copy_" and (kwargs.get("non_blocking") or args[2:] == (True,)):
            mixed = any(_place(each) == "host" for each in tensors)
        if mixed or slow_index or name in _TO_HOST | _SIZED_BY_VALUES | _FROM_LISTS:
            self.wait()
        if name in _TO_HOST:
            return func(args[0].clone(), *args[1:])
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not (name == "copy_" and _place(result) != "device"):
            self.events.append("launch")
        return result if name == "copy_" else _put(result, "device")

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        here = _place(tensor) == "device"
        there = here if device is None else device.type == "cuda"
        if here != there:
            assert not self.capturing, "a graph would copy from a buffer that has been reused"
            if not non_blocking or (there and _place(tensor) != "pinned"):
                self.wait()
        result = tensor.to(dtype or tensor.dtype, copy=copy or here != there)
        return _put(result, "device") if there else result

    def wait(self):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.events.append("wait")

    @contextmanager
    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self.capturing = cuda_graph
        try:
            with cuda_graph.recording:
                yield
            self.graphs.append(cuda_graph)
        finally:
            self.capturing = None


class Graph:
    def __init__(self, gpu):
        self._gpu, self.recording = gpu, Recording()

    def replay(self):
        assert self in self._gpu.graphs
        before = len(self._gpu.events)
        with torch._C.DisableTorchFunction():
            self.recording.replay()
        self._gpu.events[before:] = ["replay"]

    def reset(self):
        self._gpu.graphs.remove(self)


class Event:
    def __init__(self, gpu):
        self.synchronize = gpu.wait

    def record(self, stream=None):
        pass

    def query(self):
        return True


def flash_attention(query, key, value, starts, key_starts, max_q, max_k, *_, **options):
    """What FlashAttention 2's mha_varlen_fwd checks and computes when it has a block table."""
    tables, lengths = options["block_table"], options["seqused_k"]
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert all(each.dtype == torch.int32 for each in (starts, key_starts, tables, lengths))
    assert all(each.stride(-1) == 1 for each in (query, key, value, starts, tables, lengths))
    assert len(starts) == len(key_starts) == len(tables) + 1 == len(lengths) + 1
    (_, heads, size), (_, page, kv_heads, _) = query.shape, key.shape
    assert key.shape == value.shape
    assert (page % 256, size % 8, heads % kv_heads) == (0, 0, 0)
    assert size <= 256
    assert starts.diff().tolist() == [max_q] * len(query) == [1] * len(query)
    left = options.get("window_size_left", -1)
    output = torch.empty_like(query)
    for row, length in enumerate(lengths.tolist()):
        assert 0 < length <= min(max_k, tables.shape[1] * page)
        seen = torch.arange(0 if left < 0 else max(0, length - 1 - left), length)
        keys, values = (
            each[tables[row, seen // page], seen % page].repeat_interleave(heads // kv_heads, 1)
            for each in (key, value)
        )
        scores = torch.einsum("hd,khd->hk", query[row].float(), keys.float()) * options["scale"]
        output[row] = torch.einsum("hk,khd->hd", scores.softmax(1), values.float())
    return output, *(torch.empty(0) for _ in range(4))


@contextmanager
def doubled_gpu(kernel=flash_attention):
    gpu = Gpu()
    stream = SimpleNamespace(synchronize=gpu.wait)

    def paged(*args, **options):
        gpu.events.append("paged")
        return kernel(*args, **options)

    functions = {
        "set_device": lambda device: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (16 << 30, 16 << 30),
        "get_device_capability": lambda device: (9, 0),
        "current_stream": lambda: stream,
        "stream": lambda stream: nullcontext(),
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(gpu),
        "graph": gpu.graph,
        "Event": lambda **options: Event(gpu),
    }
    with ExitStack() as stack:
        for name, function in functions.items():
            # The real signature checks each call, and the real schema each call of the kernel.
            patch = mock.patch.object(torch.cuda, name, autospec=True, side_effect=function)
            stack.enter_context(patch)
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", paged, "CPU")
        stack.enter_context(mock.patch.dict("workers.device.COLLECTIVES", cuda="gloo"))
        yield stack.enter_context(gpu)
