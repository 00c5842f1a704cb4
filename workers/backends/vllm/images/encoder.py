"""Runs the vision tower for a pass, in the place of the runner's own method.

vLLM leaves it to its scheduler to keep the encoder's work and output within a budget. Here any step
is allowed: the tower takes a budget's worth at a time, and the pass gets only the parts it reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.utils.cache import LRUCache

from workers.backends.vllm.images.intake import PlacedImage
from workers.backends.vllm.images.processor import Processor
from workers.sequence import Row


class _Need(NamedTuple):
    image: PlacedImage
    first: int  # of its embeddings
    end: int


@dataclass(frozen=True)
class _Part:
    """Stands for all of an image's embeddings, of which the runner only takes slices."""

    first: int
    embeddings: torch.Tensor

    def __getitem__(self, span: slice) -> torch.Tensor:
        return self.embeddings[span.start - self.first : span.stop - self.first]


class Encoder:
    """What it keeps follows from the passes alone, so all ranks enter the same collectives."""

    def __init__(self, model_runner: Any, processor: Processor, reads_ahead: bool) -> None:
        """A proposer `reads_ahead`, by one token."""
        self._runner, self._processor, self._ahead = model_runner, processor, int(reads_ahead)
        self._budget: int = model_runner.mm_budget.get_encoder_budget()
        self._kept = LRUCache(self._budget, len)  # by digest
        self._needs: list[_Need] = []
        model_runner._execute_mm_encoder = self._run

    def forget(self) -> None:
        self._kept.clear()

    def before_forward(self, rows: list[Row]) -> None:
        self._needs = [need for row in rows if row.sequence.images for need in self._needs_of(row)]

    def _needs_of(self, row: Row) -> Iterator[_Need]:
        computed = row.sequence.computed
        for image in row.sequence.images:
            span = image.feature.mm_position
            start = max(computed - span.offset, 0)
            end = min(computed + row.count + self._ahead - span.offset, span.length)
            if start >= span.length:
                image.file = b""
            elif start < end:
                first, last = span.get_embeds_indices_in_range(start, end)
                if first < last:
                    yield _Need(image, first, last)

    def _run(self, _: object) -> None:
        self._runner.encoder_cache.clear()
        self._clear_features()
        missing: dict[bytes, list[_Need]] = {}
        # Those that go on in a later pass come last, and so are kept longest.
        for need in sorted(self._needs, key=lambda need: need.end < _embeds(need.image)):
            if (embeddings := self._kept.get(need.image.layout.digest)) is None:
                missing.setdefault(need.image.layout.digest, []).append(need)
            else:
                self._hand_over(need, embeddings)
        batch, size = list[PlacedImage](), 0
        for (image, *_), *_ in missing.values():
            if size + _embeds(image) > self._budget:
                self._encode(batch, size, missing)
                batch, size = [], 0
            batch.append(image)
            size += _embeds(image)
        if batch:
            self._encode(batch, size, missing)

    def _clear_features(self) -> None:
        """Qwen3-VL adds a buffer to its layers and then clears it, but not in a replayed graph."""
        model = self._runner.get_model()
        if tokens := getattr(model, "deepstack_input_embeds_num_tokens", 0):
            model._clear_deepstack_input_embeds(tokens)

    def _encode(
        self, images: list[PlacedImage], size: int, needs: dict[bytes, list[_Need]]
    ) -> None:
        runner, outputs = self._runner, []
        while self._kept.currsize + size > self._budget:
            self._kept.popitem()
        items = [("image", self._processor.pixels(each.file, each.layout)) for each in images]
        batches = group_and_batch_mm_kwargs(
            items, device=runner.device, pin_memory=runner.pin_memory
        )
        for _, _, inputs in batches:
            outputs += runner.model.embed_multimodal(**inputs)
        for image, output in zip(images, outputs, strict=True):
            # A view would keep its whole batch.
            self._kept[image.layout.digest] = own = output.clone() if len(images) > 1 else output
            for need in needs[image.layout.digest]:
                self._hand_over(need, own)

    def _hand_over(self, need: _Need, embeddings: torch.Tensor) -> None:
        if need.end - need.first < len(embeddings):
            embeddings = embeddings[need.first : need.end].clone()
        self._runner.encoder_cache[need.image.feature.identifier] = _Part(need.first, embeddings)


def _embeds(image: PlacedImage) -> int:
    return int(image.feature.mm_position.get_num_embeds())
