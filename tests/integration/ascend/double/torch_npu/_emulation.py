"""Makes torch accept the device `npu`, and put its tensors on the CPU."""

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend


def _on_host(value):
    is_npu = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "npu"
    return torch.device("cpu") if is_npu else value


class _NpuIsCpu(TorchFunctionMode):
    def __init__(self, npu):
        super().__init__()
        self.npu = npu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.npu._stopped:
            raise RuntimeError("NPU function error: FORCE STOP, error code is 107022")
        kwargs = kwargs or {}
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func is torch.Tensor.pin_memory:
            return args[0]
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "npu"
        kwargs = {name: _on_host(value) for name, value in kwargs.items() if name != "pin_memory"}
        return func(*map(_on_host, args), **kwargs)


def _gloo(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def install(npu):
    _setup_privateuseone_for_python_backend("npu", npu)
    _NpuIsCpu(npu).__enter__()
    torch.Tensor.npu = lambda self, *args, **kwargs: self
    torch.backends.mkldnn.is_available = lambda: False  # or its weights would be packed for it
    dist.Backend.register_backend("hccl", _gloo, devices=["npu", "cpu"])
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda self, rank: ""
    dist.is_hccl_available = lambda: True

    # vllm-ascend registers its Python operators for the NPU's dispatch key.
    register = torch.library.Library.impl

    def register_for_cpu(self, name, function, dispatch_key="", **kwargs):
        key = "CPU" if (self.ns, dispatch_key) == ("vllm", "PrivateUse1") else dispatch_key
        return register(self, name, function, key, **kwargs)

    torch.library.Library.impl = register_for_cpu
