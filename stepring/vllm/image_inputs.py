"""In vLLM's front end, has each image travel as its file, under the hash of that file.

vLLM's processor still runs, for the image's tokens. Its tensors would not fit in a message.
"""

import functools
import hashlib
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes
from vllm.utils.async_utils import make_async

from stepring._shared import image_files
from stepring._shared.image_limits import FIELD, past_limits
from stepring.client import Client
from stepring.errors import StepringError
from stepring.tls import Tls
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.options import check_options

INFO_TIMEOUT = 2.0
_KEY = "stepring_file"


class ImageInputs:
    """In the place of a renderer's `_process_multimodal`, on the thread that vLLM has for that."""

    def __init__(self, renderer: Any, config: VllmConfig) -> None:
        self._target = check_options(config).target
        # Until the daemon has answered, only its own check counts them.
        self._limit: tuple[int, str] | None = None
        self._process = renderer._process_multimodal
        renderer._process_multimodal = self
        renderer._process_multimodal_async = make_async(self, executor=renderer._mm_executor)
        _decode_later()

    def __call__(
        self,
        prompt: Any,
        mm_data: Mapping[str, Any],
        mm_uuids: object,
        mm_processor_kwargs: Mapping[str, object] | None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A client's own `mm_uuids` are dropped: with them it could claim another's image."""
        if others := sorted(kind for kind in mm_data if kind != "image"):
            raise _refusal(f"stepring's executor does not support {others[0]} input", others[0])
        if mm_processor_kwargs:
            why = "mm_processor_kwargs is the daemon's to set, in its --backend-options"
            raise _refusal(why, "mm_processor_kwargs")
        given = mm_data["image"]
        files = [_as_file(each) for each in (given if isinstance(given, list) else [given])]
        images, names = self._decode(files), [_name(file) for file in files]
        try:
            made = self._process(prompt, {"image": images}, {"image": names}, None, *args, **kwargs)
        except (AssertionError, LookupError, RuntimeError, ValueError) as error:
            why = "the model's processor refuses them, or the prompt's placeholders for them"
            raise _refusal(f"{FIELD}: {why}: {image_files.cause_of(error)}") from None
        _refuse_stray_placeholders(
            made["prompt_token_ids"], made["mm_placeholders"].get("image", ())
        )
        made["mm_kwargs"] = MultiModalKwargsItems({"image": [_as_item(file) for file in files]})
        return made

    def _decode(self, files: list[bytes]) -> list[Image.Image]:
        with suppress(StepringError), Client(self._target, Tls.from_environ()) as client:
            info = client.info(INFO_TIMEOUT)
            self._limit = info.limits.max_images, info.no_images
        images = []
        try:
            if why := past_limits(files, *self._limit or (len(files), "")):
                raise image_files.BadImageError(why)
            image_files.check_headers(files)
            for number, file in enumerate(files, 1):
                with image_files.blaming(number):
                    images.append(image_files.decode(file))
        except image_files.BadImageError as error:
            raise _refusal(f"{FIELD}: {error}") from None
        return images


def images_of(features: list[MultiModalFeatureSpec]) -> tuple[pb.Image, ...]:
    spans = ((_file_of(each), each.mm_position) for each in features)
    return tuple(pb.Image(file=file, offset=it.offset, length=it.length) for file, it in spans)


def check_features(features: list[MultiModalFeatureSpec]) -> None:
    """A client can also bring features of its own, to /inference/v1/generate."""
    try:
        files = [_file_of(feature) for feature in features]
    except (AttributeError, KeyError, TypeError):
        why = "stepring's executor does not support multimodal input that is already processed"
        raise _refusal(why) from None
    if why := past_limits(files, len(files), ""):
        raise _refusal(f"{FIELD}: {why}")
    for feature, file in zip(features, files, strict=True):
        span = feature.mm_position
        if not (0 <= span.offset < 2**31 and 0 < span.length < 2**31):
            raise _refusal(f"{FIELD}: one lies outside the prompt")
        feature.identifier = feature.mm_hash = _name(file)


def _refuse_stray_placeholders(token_ids: list[int], spans: Sequence[PlaceholderRange]) -> None:
    """vLLM takes the first ones, and so would put an image where a text has spelt one."""
    marks = {token_ids[span.extract_embeds_range()[0][0]] for span in spans}
    if sum(map(token_ids.count, marks)) > sum(span.get_num_embeds() for span in spans):
        raise _refusal(f"{FIELD}: the prompt has more placeholders; a text may not spell one")


def _file_of(feature: MultiModalFeatureSpec) -> bytes:
    data: bytes = feature.data[_KEY].data.numpy().tobytes()
    return data


def _as_file(image: object) -> bytes:
    if isinstance(image, MediaWithBytes):
        return bytes(image.original_bytes)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        why = "each must come as a file or as a PIL image, and not as embeddings or a uuid alone"
        raise _refusal(f"{FIELD}: {why}")
    pixels = image if image.mode in ("RGB", "RGBA") else image.convert("RGB")
    pixels.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _as_item(file: bytes) -> MultiModalKwargsItem:
    data = torch.frombuffer(bytearray(file), dtype=torch.uint8)
    return MultiModalKwargsItem({_KEY: MultiModalFieldElem(data, MultiModalBatchedField())})


def _name(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()


def _refusal(message: str, parameter: str = FIELD) -> VLLMValidationError:
    return VLLMValidationError(message, parameter=parameter)


@functools.cache
def _decode_later() -> None:
    """vLLM decodes each image as it arrives, before any limit. Pillow also does so on first use."""

    def load_bytes(self: Any, data: bytes) -> MediaWithBytes:
        with suppress(Exception):
            return MediaWithBytes(image_files.open_lazily(data), data)
        return MediaWithBytes(Image.Image(), data)  # which is refused with the others, by its place

    ImageMediaIO.load_bytes = load_bytes
