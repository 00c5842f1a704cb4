"""A request's part on a prefill instance, and the digest that ties it to its decode part."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, cast

from stepring.errors import StepringError
from stepring.scheduler.block_pool import hash_block, hash_root
from stepring.scheduler.driver import Driver
from stepring.scheduler.images import Prompt
from stepring.scheduler.request import Handover, Output
from stepring.v1 import executor_pb2 as pb


async def export(
    driver: Driver,
    abort: Callable[[int], None],
    prompt: Sequence[int],
    sampling: pb.Sampling,
    **extras: Any,
) -> Handover:
    """All of a handover but `peer` and `asked`. `extras` are fields of the Request."""
    # The first token and the handle, and an error in the place of each.
    events: asyncio.Queue[Output | str | StepringError] = asyncio.Queue(4)
    hear = events.put_nowait
    request_id = driver.add(prompt, sampling, hear, on_export=hear, **extras)
    try:
        if not isinstance(first := await events.get(), Output):
            raise cast(StepringError, first)
        if not isinstance(handle := await events.get(), str):
            raise cast(StepringError, handle)
    except BaseException:
        abort(request_id)
        raise
    return Handover(
        handle=handle,
        token_ids=first.token_ids,
        logprobs=first.logprobs,
        request_id=request_id,
        weights_fingerprint=first.weights_fingerprint,
        prompt_logprobs=first.prompt_logprobs,
    )


def asked(prompt: Prompt, sampling: pb.Sampling, cache_salt: str) -> bytes:
    """A digest of all that decides the first output, and of who may share the KV."""
    drawing = pb.Sampling()
    drawing.CopyFrom(sampling)
    drawing.ClearField("max_tokens")
    if not (drawing.min_tokens or drawing.HasField("grammar")):
        drawing.ClearField("stop_token_ids")
    options = drawing.SerializeToString(deterministic=True)
    images = b"".join(image.key for image in prompt.images)
    return hash_block(hash_root("", cache_salt) + options + images, prompt.token_ids)
