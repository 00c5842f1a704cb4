"""Drives vLLM's processor for the model one image at a time, and keeps what it gives."""

import copy
import hashlib
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.cache import MultiModalCache
from vllm.multimodal.inputs import MultiModalKwargsItem, PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.multimodal.processing.processor import UpdateMode
from vllm.utils.cache import LRUCache

from stepring._shared.image_files import BadImageError, blaming, decode

_LAYOUT_TOKENS = 1 << 21  # about 50 MB
_LEAST_LAYOUT_TOKENS = 256  # for what each takes beside its tokens
_SMALL_TENSOR = 64


@dataclass(frozen=True, eq=False)
class Layout:
    """All but the pixels, and so all that a sequence needs once it has the image's KV."""

    digest: bytes
    token_ids: list[int]
    is_embed: torch.Tensor | None  # which of those the encoder replaces; None for all
    shapes: MultiModalKwargsItem  # such as the grid, from which M-RoPE takes its positions
    updates: Sequence[Any]  # vLLM's recipes for a prompt
    pixel_bytes: int

    def at(self, offset: int) -> PlaceholderRange:
        return PlaceholderRange(offset, len(self.token_ids), self.is_embed)


class Processor:
    """Any thread may use it. What it has kept changes no result."""

    def __init__(self, model: ModelConfig, cache_bytes: int) -> None:
        # A copy, since vLLM finds what it has read again by the folder's name, which will change.
        self._vllm = MULTIMODAL_REGISTRY.create_processor(copy.copy(model))
        if model.hf_config.model_type in ("idefics3", "smolvlm"):
            _count_a_single_tile(self._vllm.info)
        self._text = self._vllm.dummy_inputs.get_dummy_text({"image": 1})
        self._layouts = LRUCache(
            _LAYOUT_TOKENS,
            lambda layout: min(_LEAST_LAYOUT_TOKENS + len(layout.token_ids), _LAYOUT_TOKENS),
        )
        self._pixels = LRUCache(cache_bytes, lambda item: min(_size(item), cache_bytes))
        self._caches = threading.Lock()
        self._tokenizer = threading.Lock()  # which raises if two threads use it at once

    def layout(self, file: bytes, number: int, *, with_pixels: bool = False) -> Layout:
        """`with_pixels` also has those at hand afterwards."""
        digest = hashlib.sha256(file).digest()
        with self._caches:
            layout: Layout | None = self._layouts.get(digest)
            if layout and not (with_pixels and self._pixels.get(digest) is None):
                return layout
        return self._process(file, digest, number)[0]

    def pixels(self, file: bytes, layout: Layout) -> MultiModalKwargsItem:
        with self._caches:
            item = self._pixels.get(layout.digest)
        return self._process(file, layout.digest, 1)[1] if item is None else item

    def expand(
        self, token_ids: list[int], layouts: Sequence[Layout]
    ) -> tuple[list[int], list[int]]:
        """Gives the prompt with its images' tokens, and where each image starts."""
        vllm = self._vllm
        updates = [
            [vllm._recompute_cached_prompt_update(update, index) for update in layout.updates]
            for index, layout in enumerate(layouts)
        ]
        with self._tokenizer:
            token_ids = vllm._apply_hf_processor_tokens_only(token_ids)
            self._count_placeholders(token_ids, updates)
            try:
                expanded, found = vllm._apply_prompt_updates(token_ids, {"image": updates})
            except AssertionError:
                found = {}
        if len(found.get("image", ())) != len(layouts):
            raise BadImageError("the prompt lacks a placeholder for one of them")
        return expanded, [each.start_idx for each in found["image"]]

    def _count_placeholders(self, token_ids: list[int], updates: list[list[Any]]) -> None:
        """vLLM would take the first ones, and so put an image where a text has spelt one."""
        only = [each[0] for each in updates if len(each) == 1]
        by_target = {repr(each.target): each for each in only if each.mode == UpdateMode.REPLACE}
        wanted = Counter(repr(each.target) for each in only)
        for target, update in by_target.items():
            found = sum(
                1 for _ in update.iter_token_matches(token_ids, self._vllm.info.ctx.tokenizer)
            )
            if found != wanted[target]:
                raise BadImageError(
                    f"there are {wanted[target]}, and the prompt has {found} of the placeholder "
                    f"{target}; a text may not spell it"
                )

    def _process(
        self, file: bytes, digest: bytes, number: int
    ) -> tuple[Layout, MultiModalKwargsItem]:
        vllm = self._vllm
        with blaming(number):
            image = decode(file)
        with blaming(number, "is refused by the model's processor"), self._tokenizer:
            items = vllm.info.parse_mm_data({"image": [image]})
            # With a name, vLLM spares itself a hash of the pixels.
            inputs = ProcessorInputs(self._text, items, {"image": [digest.hex()]})
            ids, made, is_applied = vllm._apply_hf_processor(inputs, TimingContext(enabled=False))
            # This raises where vLLM and transformers count the image's tokens differently.
            _, found = vllm._maybe_apply_prompt_updates(
                items, ids, made.kwargs, made.prompt_updates, is_applied
            )
            (item,), (span,) = made.kwargs["image"], found["image"]
            if not (span.length and _size(item) > _SMALL_TENSOR):  # the tower would raise
                raise ValueError("it gives no pixels")
        shapes = MultiModalKwargsItem({k: v for k, v in item.items() if _is_small(v.data)})
        (updates,) = made.prompt_updates["image"]
        layout = Layout(digest, span.tokens, span.is_embed, shapes, updates, _size(item))
        with self._caches:
            self._layouts[digest], self._pixels[digest] = layout, item
        return layout, item


def _count_a_single_tile(info: Any) -> None:
    """transformers counts no tile in an image that it does not split, so vLLM drops the pixels."""
    count = info.get_num_patches
    info.get_num_patches = lambda **arguments: max(1, count(**arguments))


def _size(item: MultiModalKwargsItem) -> int:
    return int(MultiModalCache.get_item_size(item))


def _is_small(data: object) -> bool:
    return isinstance(data, torch.Tensor) and data.numel() <= _SMALL_TENSOR
