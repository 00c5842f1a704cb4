"""vLLM's real punica wrappers on the queued GPU, with their metadata worked out on the host."""

import pytest
import torch
from vllm.config.lora import LoRAConfig
from vllm.lora.layers import LoRAMapping
from vllm.lora.ops.triton_ops.lora_kernel_metadata import LoRAKernelMeta
from vllm.lora.punica_wrapper import punica_cpu, punica_gpu

from tests.queued.gpu import CUDA, doubled_gpu
from workers.backends.vllm.lora_metadata import HostMetadata

SLOTS = [7, None, 9]
BATCHES = [((9, 9, 9, 0, 7), (9, 0, 7)), ((0, 0), (0, 0)), ((7, 9, 7), (7, 9, 7))]


def what_kernels_read(wrapper, tokens):
    found = [wrapper.token_lora_indices, wrapper.sampler_indices, wrapper.no_lora]
    if not hasattr(wrapper, "token_mapping_meta"):
        found += wrapper.prefill_metadata
    elif not wrapper.token_mapping_meta.no_lora_flag_cpu:
        found += wrapper.token_mapping_meta.meta_args(tokens, False)
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in found]


# vllm-ascend's wrapper keeps its metadata as the cpu's does.
@pytest.mark.parametrize("kind", [punica_gpu.PunicaWrapperGPU, punica_cpu.PunicaWrapperCPU])
def test_a_new_batch_gets_vllms_metadata_with_no_wait(kind, monkeypatch):
    monkeypatch.setattr(punica_gpu, "LoRAKernelMeta", LoRAKernelMeta, raising=False)
    with doubled_gpu() as gpu:
        config = LoRAConfig(max_loras=len(SLOTS))
        wrapper, reference = (kind(8, 4, at, lora_config=config) for at in (CUDA, "cpu"))
        wrapper.update_metadata = HostMetadata(wrapper)
        for tokens, rows in BATCHES:
            gpu.events.clear()
            for each in wrapper, reference:
                each.update_metadata(LoRAMapping(tokens, rows, is_prefill=True), SLOTS, 4, 512)
            assert "wait" not in gpu.events
            found, expected = (what_kernels_read(w, len(tokens)) for w in (wrapper, reference))
            assert found == expected
