"""Stands in for a device's graph capture, with torch's operators in place of kernels."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS_BACK = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def reads_back(operator, args):
    """Whether a device would have to tell the host of a value or a size."""
    if operator.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_READS_BACK.intersection(operator.tags))


class Recording(TorchDispatchMode):
    """Replays the same operators on the same memory. No Python of the caller's runs again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch spends seconds importing it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if reads_back(func, args):
            raise RuntimeError(f"{func}: operation not permitted when stream is capturing")
        kwargs = kwargs or {}
        # A captured collective does not communicate, so it cannot wait for a rank that has failed.
        if func.namespace == "c10d":
            self.calls.append((func, args, kwargs, None))
            done = torch.futures.Future()
            done.set_result(None)
            return args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()
        result = func(*args, **kwargs)
        self.calls.append((func, args, kwargs, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            fresh = func(*args, **kwargs)
            if result is None and fresh is not None:
                fresh[-1].wait()
                continue
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
