"""Turns each of torch's operators into outputs that hold poison, and work that fills them later."""

import functools
import mmap

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.graphs import reads_back
from tests.queued.memory import mark, on_device, poison, tensors_in

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
# Pages that are never written take no memory.
_ZEROS = mmap.mmap(-1, 1 << 31, flags=mmap.MAP_PRIVATE)


class Launches(TorchDispatchMode):
    """Active only inside a call on the device's tensors."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch spends seconds importing it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, gpu, kind = kwargs or {}, self._gpu, _kind(func)
        if kind == "composite":
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if kind == "no kernel":
            return func(*args, **kwargs)
        if kind == "allocation":
            return mark(func(*args, **kwargs), "device")
        if _needs_the_host(func, args, kwargs):
            gpu.wait(str(func))
            return mark(func(*args, **kwargs), "device")

        held, named = _each(_hold, args), {k: _each(_hold, v) for k, v in kwargs.items()}
        if kind == "collective":
            gpu.launch(lambda: _communicate(func, held, named))
            done = torch.futures.Future()
            done.set_result(None)
            work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
            return (args[0], work) if len(func._schema.returns) == 2 else work
        gpu.products += func.overloadpacket in _PRODUCTS
        if kind == "in place":
            gpu.launch(lambda: func(*held, **named))
            return _written(func, args, kwargs)
        if func.overloadpacket is aten._flash_attention_forward:
            func, outputs = gpu.kernel, gpu.check_paged(held, named)
        else:
            outputs = _outputs(func, held, named)
        targets = [poison(each).detach() for each in tensors_in(mark(outputs, "device"))]
        gpu.launch(lambda: _fill(targets, func(*held, **named)))
        return outputs


@functools.cache
def _kind(func):
    if func.namespace == "c10d":
        return "collective"
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
        return "composite"
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return "no kernel"
    if func.overloadpacket in _UNMARKED_VIEWS:
        return "no kernel"
    if func.overloadpacket in _ALLOCATIONS:
        return "allocation"
    return "in place" if func._schema.is_mutable else "new outputs"


def _needs_the_host(func, args, kwargs):
    if func is aten.repeat_interleave.Tensor and kwargs.get("output_size") is not None:
        return False
    return reads_back(func, args)


def _each(change, value):
    if isinstance(value, list | tuple):
        return [_each(change, each) for each in value]
    return change(value) if isinstance(value, Tensor) else value


def _hold(tensor):
    """A launch fixes the shapes, and the value of a scalar from the host."""
    return tensor.detach() if on_device(tensor) else tensor.clone()


def _written(func, args, kwargs):
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given[e.name] for e in arguments if e.alias_info and e.alias_info.is_write]
    assert all(map(on_device, tensors_in(written))), f"{func} writes to the host's memory"
    count = len(func._schema.returns)
    return tuple(written) if count > 1 else written[0] if count else None


def _outputs(func, args, kwargs):
    """Their shapes come from a run on zeros, or from torch's rules where zeros are refused."""

    def run(stand_in):
        return func(*_each(stand_in, args), **{k: _each(stand_in, v) for k, v in kwargs.items()})

    try:
        return run(lambda each: _zeros(each.dtype).as_strided(each.shape, each.stride()))
    except RuntimeError:
        shapes = run(lambda each: torch.empty_like(each, device="meta"))
        outputs = _each(lambda each: torch.empty_like(each, device="cpu"), shapes)
        return tuple(outputs) if isinstance(shapes, tuple) else outputs


@functools.cache
def _zeros(dtype):
    with torch.inference_mode(False):
        return torch.frombuffer(_ZEROS, dtype=dtype)


def _fill(targets, results):
    for target, result in zip(targets, tensors_in(results), strict=True):
        target.copy_(result)


def _communicate(func, args, kwargs):
    try:
        result = func(*args, **kwargs)
        (result[-1] if isinstance(result, tuple) else result).wait()
    except RuntimeError as error:
        raise torch.distributed.DistBackendError(f"NCCL error: {error}") from None
