"""Turns an image file into pixels, the same way in a worker and in vLLM's front end."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from stepring._shared.image_limits import MAX_IMAGE_PIXELS

# Pillow reads dozens more, some of them by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_CAUSE = 300


class BadImageError(ValueError):
    """The message names the image by its place, counted from 1."""


@contextmanager
def blaming(number: int, failure: str = "cannot be decoded") -> Iterator[None]:
    """Decoders and processors raise anything."""
    try:
        yield
    except (BadImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImageError(f"image {number} is no PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        why = f"image {number} is over max_image_pixels, {MAX_IMAGE_PIXELS}"
        raise BadImageError(why) from None
    except Exception as error:
        raise BadImageError(f"image {number} {failure}: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """vLLM wraps a processor's error in one that only prints the arguments."""
    inner = error.__cause__ if str(error).startswith("Failed to apply") else None
    return " ".join(str(inner or error).split())[:MAX_CAUSE]


def check_headers(files: Sequence[bytes]) -> None:
    pixels = 0
    for number, file in enumerate(files, 1):
        with blaming(number):
            pixels += math.prod(open_lazily(file).size)
        if pixels > MAX_IMAGE_PIXELS:
            why = f"{pixels} pixels up to image {number} are over max_image_pixels"
            raise BadImageError(f"{why}, {MAX_IMAGE_PIXELS}")


def open_lazily(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file), formats=FORMATS)


def decode(file: bytes) -> Image.Image:
    """Upright, as transformers loads it, and in RGB as vLLM converts it."""
    image = open_lazily(file)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode != "RGBA":
        return image if image.mode == "RGB" else image.convert("RGB")
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(image, mask=image.getchannel("A"))
    return on_white
