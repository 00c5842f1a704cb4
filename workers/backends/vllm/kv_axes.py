"""Says how the bytes of this rank's blocks are ordered, so that another layout can pull them.

A shape can mislead: vllm-ascend keeps an int8 cache in NZ tiles under the plain one. So only the
kernels that are named here are taken at their word.
"""

import uuid
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import __version__
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from stepring.v1.executor_pb2 import KvLayout

# By the class that implements a layer's attention. HND and NHD differ only in their strides.
PLAIN = (
    "FlashAttentionImpl",
    "FlashInferImpl",
    "TritonAttentionImpl",
    "FlexAttentionImpl",
    "AscendAttentionBackendImpl",
    "AscendFAImpl",
)
# Not vllm-ascend's, which keeps the RoPE part in a tensor of its own, and in another order.
LATENT = (
    "FlashAttnMLAImpl",
    "FlashMLAImpl",
    "FlashInferMLAImpl",
    "CutlassMLAImpl",
    "TokenspeedMLAImpl",
    "TritonMLAImpl",
)
PACKED_BY_HEAD = "CPUAttentionBackendImpl"


@dataclass(frozen=True)
class Form:
    """Of one layer's cache."""

    kernel: str
    shapes: tuple[tuple[int, ...], ...]  # of each tensor, without its first axis
    dtypes: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, module: Any, parts: list[Tensor]) -> "Form":
        kernel = type(getattr(module, "impl", module)).__name__
        shapes = tuple(tuple(part.shape[1:]) for part in parts)
        return cls(kernel, shapes, tuple(part.dtype for part in parts))

    def axes(self, layout: KvLayout) -> tuple[str, ...]:
        token_shapes = [shape[1:] for shape in self.shapes]
        if self.kernel in PLAIN and token_shapes == [(layout.kv_heads, layout.head_dim)] * 2:
            return "kv", "token", "head", "dim"
        if self.kernel in LATENT and token_shapes == [(layout.head_dim,)]:
            return "token", "head", "dim"
        return ()


def describe(layout: KvLayout, forms: list[Form], config: VllmConfig) -> None:
    """Completes a layout that has its sizes. `forms` has one for each layer."""
    kinds = list(dict.fromkeys(forms))
    dtypes = {dtype for each in kinds for dtype in each.dtypes}
    if any(dtype.itemsize == 1 for dtype in dtypes):
        layout.encoding = _encoding(config)
    axes, *others = {each.axes(layout) for each in kinds}
    if axes and not others and len(dtypes) == 1:
        layout.axes.extend(axes)
        return
    is_by_head = [each.kernel for each in kinds] == [PACKED_BY_HEAD]
    if len(kinds) == 1:
        layout.outer_axes.extend(["layer", "head"] if is_by_head else ["layer"])
    words = [f"vLLM {__version__}"]
    for each in kinds:
        words += [each.kernel, *(str(list(shape[is_by_head:])) for shape in each.shapes)]
    if kinds[0].kernel == PACKED_BY_HEAD:  # which packs for the processor's vector units
        words += [torch.backends.cpu.get_cpu_capability()]
        words += ["AMX"] * torch.cpu._is_amx_tile_supported()
    layout.packing = " ".join(words)


def locate(layout: KvLayout, config: VllmConfig) -> None:
    """Which of the model's layers and heads this rank has. All ranks call it together."""
    model, ranks, stages = config.model_config, get_tp_group(), get_pp_group()
    layout.pools = 1
    if not model.use_mla:  # whose one latent head is on every rank
        heads = model.get_total_num_kv_heads()
        layout.first_kv_head = ranks.rank_in_group * heads // ranks.world_size
    if stages.world_size > 1:
        # Not the stage's first index, since a layer may have no cache or two.
        counts = torch.zeros(stages.world_size, dtype=torch.int64, device="cpu")
        counts[stages.rank_in_group] = layout.layers
        torch.distributed.all_reduce(counts, group=stages.cpu_group)
        layout.first_layer = int(counts[: stages.rank_in_group].sum())


def _encoding(config: VllmConfig) -> str:
    """All 8-bit floats are uint8 to vLLM. Stored scales are part of the model's identity."""
    cache, method = config.cache_config, config.model_config.quantization
    name = "fp8_e4m3" if cache.cache_dtype == "fp8" else cache.cache_dtype
    if cache.calculate_kv_scales:
        return f"{name} with scales that a worker has calculated ({uuid.uuid4().hex[:8]})"
    scales = f"the scales of {method}" if method else "no stored scales"
    return f"{name} on {config.device_config.device_type} with {scales}"
