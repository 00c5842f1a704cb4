"""The limits on a sequence's images that need no look into the files."""

from collections.abc import Sequence

# Both for all of a sequence's images together. A step of such sequences still fits in a message.
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 1 << 26
IMAGE_CACHE_BYTES = 1 << 30
FIELD = "images"


def past_limits(files: Sequence[bytes], max_images: int, no_images: str) -> str:
    """Why these are refused, or "". `no_images` is Info.no_images."""
    if files and not max_images:
        return f"this daemon takes none: {no_images or 'its release is too old'}"
    if len(files) > max_images:
        return f"{len(files)} are over max_images, {max_images}"
    if (size := sum(map(len, files))) > MAX_IMAGE_BYTES:
        return f"{size} bytes are over max_image_bytes, {MAX_IMAGE_BYTES}"
    return ""
