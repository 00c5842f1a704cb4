"""Stands in for a GPU, whose work is queued and finishes later.

A `cuda` tensor is a CPU tensor whose storage is marked. Kernels, collectives, graph replays and
copies to and from pinned memory take their turn on the current stream. All else that touches the
device's memory waits for the stream, and is counted. The two memories cannot be mixed.
"""

import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.queued import driver
from tests.queued.attention import flash_attention
from tests.queued.launches import Launches
from tests.queued.memory import is_pinned, mark, on_device, poison, tensors_in
from tests.queued.queue import Queue

CUDA = torch.device("cuda", 0)
LULL = 0.005
_CPU = torch.device("cpu")
_TO_HOST = {"tolist", "item", "cpu", "equal", "__repr__", "__format__"}
_TO_HOST |= {"__bool__", "__int__", "__float__", "__index__"}
_FROM_LISTS = {"tensor", "as_tensor", "new_tensor"}
_ABOUT_SHAPES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous"}


class Gpu(TorchFunctionMode):
    """Each thread that uses the device enters it."""

    def __init__(self, kernel, lull):
        super().__init__()
        self.kernel, self.lull, self.device = kernel, lull, CUDA
        self.queues = []
        self._default, self._thread = Stream(self), threading.local()
        self.events = []  # "launch", "wait", "replay", and "paged" for a call outside a graph
        self.graphs = []  # those that hold memory
        self.products = 0  # matrix products and replays so far, which only a model launches
        self.capturing = None
        self.report = lambda line: None  # hears of each wait, and of each event that the host sees

    @property
    def stream(self):
        return getattr(self._thread, "stream", self._default)

    @contextmanager
    def use(self, stream):
        before, self._thread.stream = self.stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        tensors = tensors_in([*args, *kwargs.values()])
        there = any(map(on_device, tensors))
        if name == "__get__" and there:
            answers = {"device": self.device, "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(func.__self__, "__name__", "")) in answers:
                return answers[attribute]
        if name in _ABOUT_SHAPES:
            return func(*args, **kwargs)
        if name == "as_tensor" and "__cuda_array_interface__" in getattr(args[0], "__dict__", ()):
            return driver.from_interface(args[0])
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "pin_memory":
            assert not there, "only the host's memory can be pinned"
            return args[0] if is_pinned(args[0]) else mark(args[0].clone(), "pinned")
        if name == "to":
            return self._to(*args, **kwargs)
        if name == "copy_" and on_device(args[0]) != on_device(args[1]):
            return self._transfer(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            assert not there or kwargs.get("device"), "only the host's memory can be pinned"
            result = func(*args, **kwargs)
            return mark(poison(result) if name.startswith("empty") else result, "pinned")
        if name != "device" and kwargs.get("device") is not None:
            there = torch.device(kwargs["device"]).type == "cuda"
            if there:
                kwargs["device"], tensors = _CPU, tensors if name in _FROM_LISTS else []
        if not there:
            return func(*args, **kwargs)
        return self._call(name, func, args, kwargs, tensors)

    def _call(self, name, func, args, kwargs, tensors):
        assert name not in ("numpy", "__array__"), "numpy cannot read the device's memory"
        if name in _TO_HOST:
            self.wait(name)
            return func(args[0].clone(), *args[1:], **kwargs)
        if name in _FROM_LISTS:
            self.wait(name)
            return mark(func(*args, **kwargs).clone(), "device")
        mixed = any(not on_device(each) and each.dim() for each in tensors)
        assert not mixed or name == "__getitem__", f"{name} mixes host and device"
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else [index]
        if mixed or any(isinstance(each, list) for each in parts):
            self.wait(f"{name} with an index from the host")
        with Launches(self):
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.events.append("launch")
        return result

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_device(args[0]):
            device = self.device
        here, dtype = on_device(tensor), dtype or tensor.dtype
        there = here if device is None else device.type == "cuda"
        if here == there:
            with Launches(self) if here else nullcontext():
                return tensor.to(dtype, copy=copy)
        place = "device" if there else "pinned" if non_blocking else "host"
        target = mark(poison(torch.empty_like(tensor, dtype=dtype)), place)
        return self._transfer(target, tensor, non_blocking)

    def _transfer(self, target, source, non_blocking=False):
        assert not self.capturing, "a graph would copy from a buffer that has been reused"
        host = source if on_device(target) else target
        # torch takes a strided tensor through a temporary, which is not pinned.
        if non_blocking and is_pinned(host) and host.is_contiguous():
            held = target.detach(), source.detach().expand_as(target)
            self.launch(lambda: Tensor.copy_(*held))
            return target
        self.wait("a blocking copy")
        return target.copy_(source)

    def launch(self, work):
        if self.capturing:
            self.capturing.work.append(work)
        else:
            self.stream.queue.put(work)

    def wait(self, cause, queues=None):
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.events.append("wait")
        self.report(f"wait {cause}")
        for queue in queues or [self.stream.queue]:
            queue.drain()

    def check_paged(self, args, kwargs):
        """Tries the kernel on no rows, for what it refuses at the launch. Gives its outputs."""
        if not self.capturing:
            self.events.append("paged")
        query, key, value, starts, key_starts, *rest = args
        empty = {name: kwargs[name][:0] for name in ("block_table", "seqused_k")}
        ends = torch.zeros_like(starts[:1]), torch.zeros_like(key_starts[:1])
        _, *others = self.kernel(query[:0], key, value, *ends, *rest, **kwargs | empty)
        return torch.empty_like(query), *others

    @contextmanager
    def graph(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self.stream.queue.drain()  # as torch does before a capture
        self.capturing = cuda_graph
        try:
            yield
            self.graphs.append(cuda_graph)
        finally:
            self.capturing = None

    def set_device(self, device):
        self.device = torch.device("cuda", device) if isinstance(device, int) else device


class Graph:
    """Replays the same operators on the same memory. No Python of the caller's runs again."""

    def __init__(self, gpu):
        self._gpu, self.work = gpu, []

    def replay(self):
        assert self in self._gpu.graphs
        self._gpu.events.append("replay")
        self._gpu.products += 1
        for work in self.work:
            self._gpu.launch(work)

    def reset(self):
        self._gpu.graphs.remove(self)


class Stream:
    def __init__(self, gpu):
        self._gpu, self.queue = gpu, Queue(gpu.lull)
        gpu.queues.append(self.queue)

    def synchronize(self):
        self._gpu.wait("synchronize", [self.queue])

    def record_event(self):
        event = Event(self._gpu)
        event.record(self)
        return event


class Event:
    def __init__(self, gpu):
        self._gpu, self._queue, self._place, self._products = gpu, gpu.stream.queue, 0, None

    def record(self, stream=None):
        self._queue = (stream or self._gpu.stream).queue
        self._place, self._products = self._queue.queued, self._gpu.products

    def query(self):
        reached = self._queue.done >= self._place
        self._queue.check()
        if reached:
            self._report()
        else:
            time.sleep(0.0005)  # this device needs the GIL, which a polling host would keep
        return reached

    def synchronize(self):
        self._gpu.events.append("wait")
        # That thread waits for every pass from the start, and nothing would ever be late.
        self._queue.reach(self._place, not threading.current_thread().name.startswith("replier"))
        self._report()

    def _report(self):
        if self._products is not None:
            busy = self._gpu.products > self._products
            self._gpu.report("event with a pass behind it" if busy else "event")
            self._products = None


def _pin_in_place(device, host):
    if device != "cpu":
        mark(host, "pinned")


@contextmanager
def doubled_gpu(kernel=flash_attention, lull=LULL):
    """With a `lull` of `math.inf`, no work runs before the host waits for it."""
    gpu = Gpu(kernel, lull)
    destroy = torch.distributed.destroy_process_group

    def destroy_behind_the_stream(*args):
        for queue in gpu.queues:
            queue.outlive_the_collectives()
        destroy(*args)

    # The real signature checks each call of these.
    checked = {
        "set_device": gpu.set_device,
        "device_count": lambda: 8,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (16 << 30, 16 << 30),
        "get_device_capability": lambda device: (9, 0),
        "Stream": lambda: Stream(gpu),
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(gpu),
        "graph": gpu.graph,
    }
    # A mock would remember each of the many calls of these.
    frequent = {
        "current_stream": lambda device=None: gpu.stream,
        "stream": gpu.use,
        "synchronize": lambda device=None: gpu.wait("synchronize", gpu.queues),
        "Event": lambda enable_timing=False, blocking=False: Event(gpu),
    }
    with ExitStack() as stack:
        patch = stack.enter_context
        for name, function in checked.items():
            patch(mock.patch.object(torch.cuda, name, autospec=True, side_effect=function))
        patch(mock.patch.multiple(torch.cuda, **frequent))
        patch(mock.patch("torch.distributed.destroy_process_group", destroy_behind_the_stream))
        patch(mock.patch("workers.platform.tensors.pin", _pin_in_place))
        patch(mock.patch("workers.platform.cuda.LIBRARY", driver.library()))
        patch(mock.patch.dict("workers.distributed.groups.COLLECTIVES", cuda="gloo"))
        stack.callback(lambda: [queue.close() for queue in gpu.queues])
        yield stack.enter_context(gpu)
