"""LoRA through vLLM's own manager, which is given adapters from memory and never reads a file."""

import itertools
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from vllm.lora.layers import MergedColumnParallelLinearWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.worker.worker_base import WorkerWrapperBase

from workers.backends.vllm.lora_metadata import HostMetadata
from workers.lora.files import AdapterWeights, ModuleShape
from workers.lora.slots import LoraSlots


class Lora(NamedTuple):
    request: LoRARequest
    model: LoRAModel


class VllmLoraSlots(LoraSlots[Lora]):
    def __init__(self, worker: WorkerWrapperBase) -> None:
        self._worker = worker
        self._models: dict[int, LoRAModel] = {}
        manager = worker.model_runner.lora_manager
        self.modules = dict(_modules(manager._adapter_manager))
        if manager.device.type != "cuda":
            _spare_the_gather(manager._adapter_manager)
        if manager.device.type != "cpu":
            for wrapper in manager._adapter_manager.punica_wrapper_mapping.values():
                wrapper.update_metadata = HostMetadata(wrapper)
        # The ids up to the number of slots are those of a dummy batch's adapters.
        self._ids = itertools.count(manager.lora_config.max_loras + 1)
        # A dummy batch drops all adapters. The next step would read their folders again, and take
        # whatever is there by then.
        manager._load_adapter = lambda request: self._models[request.lora_int_id]

    def prepare(self, adapter: AdapterWeights) -> Lora:
        id_ = next(self._ids)
        layers = {
            module: LoRALayerWeights(module, len(a), len(a), a, b, scaling=1)
            for module, (a, b) in adapter.deltas.items()
        }
        request = LoRARequest(lora_name=str(id_), lora_int_id=id_, lora_path="in memory")
        return Lora(request, LoRAModel(id_, adapter.rank, layers))

    @torch.inference_mode()
    def add(self, weights: Lora) -> None:
        self._models[weights.model.id] = weights.model
        self._worker.add_lora(weights.request)

    def remove(self, weights: Lora) -> None:
        self._worker.remove_lora(weights.model.id)
        del self._models[weights.model.id]


def _spare_the_gather(manager: Any) -> None:
    """Under tp, vLLM's joined layers gather A's product as if each rank had only a part of A.

    Only its Triton kernels overlook the surplus. The other layers' way needs no collective.
    """
    for layer in manager.modules.values():
        if isinstance(layer, MergedColumnParallelLinearWithLoRA) and layer.tp_size > 1:
            layer.apply = MethodType(BaseLinearLayerWithLoRA.apply, layer)


def _modules(manager: Any) -> Iterator[tuple[str, ModuleShape]]:
    """vLLM joins some projections into one layer, and an adapter has them apart."""
    for name, layer in manager.modules.items():
        if isinstance(layer, BaseLinearLayerWithLoRA):
            names, widths = manager.packed_modules.get(name, [name]), _widths(layer.base_layer)
            if len(names) == 1:
                widths = [sum(widths)]
            if len(names) == len(widths):
                shapes = (ModuleShape(width, layer.base_layer.input_size) for width in widths)
                yield from zip(names, shapes, strict=True)


def _widths(linear: Any) -> list[int]:
    if isinstance(linear, QKVParallelLinear):  # its own sizes count each copy of a KV head
        heads, kv_heads, size = linear.total_num_heads, linear.total_num_kv_heads, linear.head_size
        return [heads * size, kv_heads * size, kv_heads * linear.v_head_size]
    return list(getattr(linear, "output_sizes", [linear.output_size]))
