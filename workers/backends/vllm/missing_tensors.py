"""Refuses a checkpoint that leaves a part of vLLM's model unwritten.

vLLM's own check passes over every linear layer, expert and quantized model. And it goes by whole
parameters, where one holds q, k and v, or all experts. So each such part gets a mark before the
load, which its tensor overwrites, however the model's code names, splits or packs it.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import FusedMoE
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import base_loader

from workers.errors import ConfigError

# Floats get a NaN, which passes the loaders that compare a value with the one before it.
NAN_MARK = b"\xff" * 8
INTEGER_MARK = bytes.fromhex("9c3b51e7a2d8460f7be513c98d24f6a1")
# A quantized layer has further kinds, which a checkpoint may leave out of all layers, or of none.
REQUIRED_KINDS = ("weight", "qweight", "weight_packed", "weight_scale_inv", "scales")
# Those that a scheme's kernel reads too. ModelSlim's static one has only a product of two scales.
REQUIRED_BY_SCHEME: dict[str, tuple[str, ...]] = {
    "AscendW8A8LinearMethod": ("input_scale", "input_offset", "deq_scale", "quant_bias"),
    "AscendW8A8DynamicLinearMethod": ("weight_scale",),
    "AscendW8A8DynamicFusedMoEMethod": ("weight_scale",),
    "CompressedTensorsW8A8Int8": ("input_scale", "input_zero_point"),
}
FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
EXPERT_PARTS = {"w13": ("w1", "w3"), "w2": ("w2",)}
EXPERT_SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
MAX_NAMED = 4
# What an EAGLE or MTP head takes from the model if it has none of its own.
BORROWED = re.compile(r"embed_tokens|lm_head|shared_head\.head|draft_id_to_target_id")


@contextmanager
def refused(config: Any) -> Iterator[None]:
    """Around vLLM's load. Its own `enable_weights_track: false` turns this off too."""
    initialize = base_loader.initialize_model

    def initialize_checked(*arguments: Any, **options: Any) -> nn.Module:
        model: Any = initialize(*arguments, **options)
        files = options.get("model_config") or config.model_config
        is_tied = getattr(files.hf_text_config, "tie_word_embeddings", False)
        is_head = files is not config.model_config and config.speculative_config.use_eagle()

        def load_weights(weights: Iterable[tuple[str, Tensor]]) -> set[str] | None:
            del model.load_weights  # so that the class's shows again
            loaded, missing = load_and_find_missing(model, weights, is_tied)
            if missing := [name for name in missing if not (is_head and BORROWED.search(name))]:
                more = f" and {len(missing) - MAX_NAMED} more" if missing[MAX_NAMED:] else ""
                raise ConfigError(
                    f"the tensor {', '.join(missing[:MAX_NAMED])}{more} is in no weight file of "
                    f"{files.model}. Check that config.json belongs to these "
                    "weights, or download the model again"
                )
            return loaded

        model.load_weights = load_weights
        return model  # type: ignore[no-any-return]

    extra = config.load_config.model_loader_extra_config
    if not (isinstance(extra, dict) and extra.get("enable_weights_track") is False):
        base_loader.initialize_model = initialize_checked
    try:
        yield
    finally:
        base_loader.initialize_model = initialize


def load_and_find_missing(
    model: Any, weights: Iterable[tuple[str, Tensor]], is_tied: bool = False
) -> tuple[set[str] | None, list[str]]:
    """Gives what the model's `load_weights` does, and the missing tensors as files name them."""
    stored: set[str] = set()

    def noted() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            stored.add(name)
            yield name, tensor

    parameters = [_Parameter(model, name) for name, _ in model.named_parameters()]
    parameters = [each for each in parameters if not each.has_a_default(is_tied)]
    for each in parameters:
        each.mark()
    loaded: set[str] | None = model.load_weights(noted())
    if mapper := getattr(model, "hf_to_vllm_mapper", None):
        stored.update(mapper.apply_list(list(stored)))
    gaps = {each: each.unmark(stored, loaded) for each in parameters}
    found_elsewhere = {each.position for each in parameters if not all(gaps[each].values())}
    missing = [
        name
        for each in parameters
        if each.is_required or each.position in found_elsewhere
        for name in each.missing(gaps[each], stored, loaded or ())
    ]
    return loaded, missing


Gaps = dict[tuple[int, int], bool]  # for each local expert, or 0, and part: whether it is unwritten


class _Parameter:
    def __init__(self, model: Any, name: str) -> None:
        self.name, self._model = name, model
        self._path, _, self._leaf = name.rpartition(".")
        self._module = module = model.get_submodule(self._path)
        self._method = getattr(module, "quant_method", None)
        # vllm-ascend's methods and that of compressed-tensors each stand for many schemes.
        scheme = getattr(self._method, "quant_method", None) or getattr(module, "scheme", None)
        self._scheme = type(scheme).__name__
        self._address = self._data.data_ptr()
        self._saved: list[Tensor] = []
        group, _, kind = self._leaf.partition("_")
        self._has_experts = isinstance(module, FusedMoE) and group in EXPERT_PARTS
        self._kind = kind if self._has_experts else self._leaf
        self._axis, self._offsets = self._split_experts() if self._has_experts else self._split()
        self.position = re.sub(r"\d+\.", "", name), type(self._method), self._scheme

    @property
    def is_required(self) -> bool:
        scales = REQUIRED_BY_SCHEME.get(self._scheme, ())
        if getattr(self._module, "ascend_quant_method", "") == "compressed-tensors":
            scales = "weight_scale", "input_scale"  # from which vllm-ascend works out the rest
        elif not self._scheme.startswith("Ascend"):
            scales += ("weight_scale",)
        is_plain = type(self._method).__name__.startswith("Unquantized")
        return is_plain or self._kind in (*REQUIRED_KINDS, *scales)

    def has_a_default(self, is_tied: bool) -> bool:
        is_kv_scale = isinstance(self._method, BaseKVCacheMethod) or (
            isinstance(self._module, AttentionLayerBase) and self._leaf.endswith("_scale")
        )
        # Such a layer reads an earlier one's keys and values.
        owner = self._model.get_submodule(self._path.rpartition(".")[0])
        is_unused = getattr(owner, "is_kv_shared_layer", False) and self._path.endswith("k_norm")
        # vllm-ascend gives every norm a bias of zeros if ModelSlim has given one to any.
        is_spare_bias = self._leaf == "bias" and hasattr(self._module, "bias_loaded")
        is_copy = is_tied and self._path.endswith("lm_head")
        return bool(is_kv_scale or is_unused or is_spare_bias or is_copy)

    def mark(self) -> None:
        for spot in self._spots():
            self._saved.append(spot.clone())
            spot.copy_(self._mark_for(spot).expand_as(spot))

    def unmark(self, stored: Collection[str], loaded: Collection[str] | None) -> Gaps:
        """Puts back what no tensor has overwritten."""
        data = self._data
        is_a_byte = data.nbytes == 1 and self.is_required  # which has no room for a mark
        if is_a_byte or (data.is_meta and getattr(self._method, "uses_meta_device", False)):
            return self._gaps_by_name(stored, loaded)
        gaps: Gaps = {}
        if self._saved and data.data_ptr() == self._address:
            for part, (spot, saved) in enumerate(zip(self._spots(), self._saved, strict=True)):
                for expert, row in enumerate(spot.tolist()):
                    gaps[expert, part] = bytes(row) == self._mark[: len(row)]
                    if gaps[expert, part]:
                        spot[expert].copy_(saved[expert])
        return gaps or {(0, 0): False}

    def missing(self, gaps: Gaps, stored: Collection[str], loaded: Collection[str]) -> list[str]:
        """A tensor that the files have, or that the model says it has set, is never missing."""
        if not any(gaps.values()) or self.name in stored:
            return []
        if all(gaps.values()) and self.name in loaded:
            return []
        names = {self._stored_name(*place, stored): is_gap for place, is_gap in gaps.items()}
        is_scale_for_each = not self._has_experts and self._data.numel() == len(self._offsets) > 1
        if is_scale_for_each and not any(name in stored for name in names):
            # Weights that were stored fused have one scale.
            return [self.name] if all(gaps.values()) else []
        return [name for name, is_gap in names.items() if is_gap and name not in stored]

    @property
    def _data(self) -> Tensor:
        parameter = getattr(self._module, self._leaf, None)
        is_there = isinstance(parameter, Tensor) and not nn.parameter.is_lazy(parameter)
        return parameter.data if is_there else torch.empty(0)  # type: ignore[union-attr]

    @property
    def _mark(self) -> bytes:
        data = self._data
        is_wide_float = data.is_floating_point() and data.itemsize > 1
        return NAN_MARK[: data.itemsize] if is_wide_float else INTEGER_MARK

    def _mark_for(self, spot: Tensor) -> Tensor:
        return torch.tensor(list(self._mark), dtype=torch.uint8, device=spot.device)

    def _split(self) -> tuple[int, list[int]]:
        """The axis along which the parts lie, and a place in each."""
        data, sizes = self._data, getattr(self._module, "output_partition_sizes", ())
        axis = getattr(getattr(self._module, self._leaf), "output_dim", None)
        owner = self._model.get_submodule(self._path.rpartition(".")[0])
        if len(sizes) < 2 or getattr(owner, "is_kv_shared_layer", False):
            return 0, [0]
        if axis is None or axis >= data.dim():
            return 0, list(range(len(sizes) if data.shape == (len(sizes),) else 1))
        # The middle, since packing and blocks round the ends.
        ends = zip(accumulate(sizes), sizes, strict=True)
        return axis, [(end - size // 2 - 1) * data.shape[axis] // sum(sizes) for end, size in ends]

    def _split_experts(self) -> tuple[int, list[int]]:
        data = self._data
        is_transposed = getattr(getattr(self._module, self._leaf), "is_transposed", False)
        axis = 2 if is_transposed and data.dim() == 3 else 1
        is_gated = self._leaf.startswith("w13") and self._module.moe_config.is_act_and_mul
        has_halves = is_gated and data.dim() > 1 and data.shape[axis] > 1
        return axis, [0, data.shape[axis] // 2] if has_halves else [0]

    def _spots(self) -> list[Tensor]:
        """For each part, the bytes that take its mark, in a row for each expert."""
        data = self._data
        if data.is_meta or not data.numel() or not data.is_contiguous():
            return []
        rows = data.view(len(data) if self._has_experts and data.dim() else 1, -1).view(torch.uint8)
        stride = data.stride(self._axis) * data.itemsize if self._axis < data.dim() else 0
        width = len(self._mark)
        spots = [rows[:, offset * stride :][:, :width] for offset in self._offsets]
        is_roomy = len(spots) == 1 or (self._offsets[1] - self._offsets[0]) * stride >= 2 * width
        fits = all(spot.shape[1] == width for spot in spots) and (width <= 8 or is_roomy)
        return spots if fits else []

    def _gaps_by_name(self, stored: Collection[str], loaded: Collection[str] | None) -> Gaps:
        """A layer that is quantized as it loads has no memory until all its tensors have come."""
        experts = range(len(self._data) if self._has_experts else 1)
        places = [(expert, part) for expert in experts for part in range(len(self._offsets))]
        gaps = {place: self._stored_name(*place, stored) not in stored for place in places}
        is_named_otherwise = all(gaps.values()) and (loaded is None or self.name in loaded)
        return dict.fromkeys(places, False) if is_named_otherwise else gaps

    def _stored_name(self, expert: int, part: int, stored: Collection[str]) -> str:
        if self._has_experts:
            if (local_ids := self._module.expert_map) is not None:
                expert = local_ids.tolist().index(expert) if expert in local_ids else expert
            short = EXPERT_PARTS[self._leaf.partition("_")[0]][part]
            is_short = any(f"{self._path}.{n}.w2.{self._kind}" in stored for n in (0, 1, expert))
            matrix = short if is_short else EXPERT_SYNONYMS[short]
            return f"{self._path}.{expert}.{matrix}.{self._kind}"
        if len(self._offsets) == 1:
            return self.name
        owner, _, fused = self._path.rpartition(".")
        parts = (FUSED | getattr(self._model, "packed_modules_mapping", {})).get(fused, ())
        if len(parts) != len(self._offsets):
            return f"for part {part + 1} of {self.name}"
        return f"{owner}.{parts[part]}.{self._leaf}"
