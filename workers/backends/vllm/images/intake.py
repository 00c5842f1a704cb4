"""Takes in a prompt's images ahead of its sequence, and then checks the sequence against them."""

import io
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec

from stepring._shared.image_files import BadImageError, check_headers
from stepring._shared.image_limits import FIELD, past_limits
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm.images.processor import Layout, Processor
from workers.errors import ConfigError, Refusal

_THREADS = 2  # one decodes while the other is in the processor
_TRIAL_SIZE = 224, 224


@dataclass(slots=True, eq=False)
class PlacedImage:
    file: bytes  # empty once the sequence is past it
    layout: Layout
    feature: MultiModalFeatureSpec  # what vLLM's runner is told; it has no pixels


class Intake:
    def __init__(self, spec: Spec, model_runner: Any) -> None:
        """Reads all that it will ever need of the model's files."""
        model = model_runner.model_config
        if not model_runner.supports_mm_inputs:
            raise ConfigError("vLLM gives this model no images; leave out --max-images")
        self.processor = Processor(model, spec.limits.image_cache_bytes)
        self._spec, self._runner = spec, model_runner
        self._most_embeds = model_runner.mm_budget.get_encoder_budget()
        self._names = map(str, itertools.count())
        # A team of threads for each would take the cores from the passes. vLLM's worker for the cpu
        # has put a warning in the place of torch.set_num_threads.
        self._threads = ThreadPoolExecutor(_THREADS, "image", torch._C.set_num_threads, (1,))
        Image.new("RGB", _TRIAL_SIZE).save(trial := io.BytesIO(), "PNG")
        try:
            self.processor.layout(trial.getvalue(), 1)
        except BadImageError as error:
            raise ConfigError(f"in a trial, {error}. --max-images 0 serves text alone") from None

    def prepare(self, prompt: pb.ImagePrompt) -> Future[pb.PrepareImagesResponse]:
        return self._threads.submit(self._prepare, list(prompt.token_ids), list(prompt.files))

    def place(self, new: pb.NewSequence) -> tuple[PlacedImage, ...]:
        files, token_ids = [image.file for image in new.images], list(new.token_ids)
        placed, end, prompt_length = [], 0, new.prompt_length or len(token_ids)
        with _as_refusal():
            layouts = self._layouts(files, with_pixels=False)
        for number, (image, layout) in enumerate(zip(new.images, layouts, strict=True), 1):
            start, length = image.offset, len(layout.token_ids)
            if image.length != length:
                why = f"has {image.length} tokens, and the daemon's processor gives it {length}"
                raise Refusal(FIELD, f"image {number} {why}")
            if not end <= start <= prompt_length - length:
                why = "does not lie within the prompt, behind the one before it"
                raise Refusal(FIELD, f"image {number} {why}")
            if not _fits(token_ids[start : (end := start + length)], layout):
                raise Refusal(FIELD, f"the tokens from {start} on are not those of image {number}")
            name, span = next(self._names), layout.at(start)
            feature = MultiModalFeatureSpec(layout.shapes, "image", name, span)
            file = files[number - 1] if end > new.computed_tokens else b""
            placed.append(PlacedImage(file, layout, feature))
        self._try_positions(token_ids, [each.feature for each in placed])
        return tuple(placed)

    def _prepare(self, token_ids: list[int], files: list[bytes]) -> pb.PrepareImagesResponse:
        try:
            with _as_refusal():
                layouts = self._layouts(files, with_pixels=True)
                offsets = [0] * len(layouts)
                if token_ids and layouts:
                    token_ids, offsets = self.processor.expand(token_ids, layouts)
        except Refusal as refusal:
            error = pb.Error(code=refusal.code, message=str(refusal), field=refusal.field)
            return pb.PrepareImagesResponse(error=error)
        return pb.PrepareImagesResponse(
            token_ids=token_ids,
            images=[
                pb.Image(offset=offset, length=len(layout.token_ids))
                for offset, layout in zip(offsets, layouts, strict=True)
            ],
            cached_bytes=sum(layout.pixel_bytes for layout in set(layouts)),
        )

    def _layouts(self, files: Sequence[bytes], *, with_pixels: bool) -> list[Layout]:
        spec, layouts, tokens = self._spec, [], 0
        if why := past_limits(files, spec.limits.max_images, spec.no_images):
            raise BadImageError(why)
        check_headers(files)
        for number, file in enumerate(files, 1):
            layouts.append(layout := self.processor.layout(file, number, with_pixels=with_pixels))
            if (tokens := tokens + len(layout.token_ids)) >= spec.max_model_len:
                why = f"{tokens} tokens up to image {number} leave no room for output"
                raise BadImageError(f"{why} within the model's limit of {spec.max_model_len}")
            if (embeds := layout.at(0).get_num_embeds()) > self._most_embeds:
                why = f"has {embeds} embeddings, and the encoder has room for {self._most_embeds}"
                raise BadImageError(f"image {number} {why}")
        return layouts

    def _try_positions(self, token_ids: list[int], features: list[MultiModalFeatureSpec]) -> None:
        """Some models find their images by the tokens, and a stray one would fail the pass."""
        if not self._runner.uses_mrope:
            return
        try:
            positions, _ = self._runner.get_model().get_mrope_input_positions(token_ids, features)
        except (AssertionError, LookupError, ValueError):
            positions = None
        if positions is None or positions.shape[-1] != len(token_ids):
            raise Refusal(FIELD, "the model cannot tell them from other placeholders in the tokens")


@contextmanager
def reading_processor_files(model: ModelConfig) -> Iterator[None]:
    """vLLM looks where the model is, and a replacement has only its copy, with the tokenizer."""
    name, model.model = model.model, model.tokenizer
    try:
        yield
    finally:
        model.model = name


def _fits(token_ids: list[int], layout: Layout) -> bool:
    """The tokens between its embeddings are text, in which some models count their images."""
    if layout.is_embed is None:
        return token_ids == layout.token_ids
    pairs = itertools.compress(
        zip(token_ids, layout.token_ids, strict=True), layout.is_embed.tolist()
    )
    return all(given == wanted for given, wanted in pairs)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except BadImageError as error:
        raise Refusal(FIELD, str(error)) from None
