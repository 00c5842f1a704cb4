"""OpenAI's image_url parts. The gateway only unwraps them: workers decode, and nothing fetches."""

import binascii
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from stepring._shared.image_limits import MAX_IMAGE_BYTES
from stepring.gateway.fields import OpenAIBaseModel

MAX_HEADER = 256
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def _file_in(url: object) -> bytes:
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise ValueError("the gateway fetches nothing; send a URL like data:image/png;base64,...")
    comma = url.find(",", 0, MAX_HEADER)
    if comma < 0 or not url[:comma].lower().endswith(";base64"):
        raise ValueError("a data URL must be in base64, like data:image/png;base64,...")
    # Encoders break lines, and some leave out the padding.
    text = url[comma + 1 :].encode(errors="replace").translate(_FROM_URL_SAFE, b" \t\r\n")
    text = text.rstrip(b"=")
    if (size := len(text) * 3 // 4) > MAX_IMAGE_BYTES:
        raise ValueError(f"{size} bytes are over max_image_bytes, {MAX_IMAGE_BYTES}")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error as error:
        raise ValueError(f"its base64 is damaged: {error}") from None


class ImageUrl(OpenAIBaseModel):
    file: Annotated[bytes, BeforeValidator(_file_in), Field(alias="url")]
    # As in vLLM, the model's processor alone chooses the size.
    detail: Literal["auto", "low", "high"] = "auto"


class ImagePart(OpenAIBaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl
    uuid: str = ""  # vLLM's. An image is known by its content alone
