"""PrepareImages: the daemon only hands a prompt's images to the workers of one DP group."""

import asyncio

from executor.dispatch.lane import CallError
from executor.dispatch.meshes import Meshes
from stepring._shared.image_limits import FIELD, past_limits
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call

PREPARE_TIMEOUT = 60.0
# For each DP group. More would only wait in its workers, ahead of the control lane's other calls.
AT_ONCE = 4
MAX_WAITING = 64


class ImagePreparer:
    def __init__(self) -> None:
        self._turns: dict[int, asyncio.Semaphore] = {}
        self._waiting: dict[int, int] = {}

    async def prepare(
        self, prompt: pb.ImagePrompt, info: pb.Info, meshes: Meshes
    ) -> pb.PrepareImagesResponse:
        """Raises a CallError where the images are not known to be at fault."""
        if why := _problem(prompt, info):
            error = pb.Error(code=pb.CODE_INVALID_ARGUMENT, message=f"{FIELD}: {why}", field=FIELD)
            return pb.PrepareImagesResponse(error=error)
        if not prompt.files:
            return pb.PrepareImagesResponse(token_ids=prompt.token_ids)
        group = prompt.dp_group
        mesh = next(each for each in meshes if group in each.dp_groups)
        if self._waiting.setdefault(group, 0) >= MAX_WAITING:
            raise CallError(pb.CODE_UNAVAILABLE, "too many images are being prepared")
        self._waiting[group] += 1
        try:
            async with self._turns.setdefault(group, asyncio.Semaphore(AT_ONCE)):
                if not mesh.is_healthy:
                    raise CallError(pb.CODE_UNAVAILABLE, f"DP group {group} is not ready")
                prompt.dp_group = mesh.dp_groups.index(group)
                try:
                    replies = await mesh.control.call(Call(prepare_images=prompt), PREPARE_TIMEOUT)
                except CallError as error:
                    raise CallError(pb.CODE_ABORTED, f"preparing images failed: {error}") from None
        finally:
            self._waiting[group] -= 1
        return next(reply.images for reply in replies if reply.HasField("images"))


def _problem(prompt: pb.ImagePrompt, info: pb.Info) -> str:
    model = info.model
    if prompt.dp_group >= info.dp_groups:
        return f"there is no DP group {prompt.dp_group}"
    if len(prompt.token_ids) >= model.max_model_len:
        return f"their prompt has no room within the model's limit of {model.max_model_len} tokens"
    if (highest := max(prompt.token_ids, default=0)) >= model.vocab_size:
        return f"their prompt's token {highest} is outside the vocabulary of {model.vocab_size}"
    return past_limits(prompt.files, info.limits.max_images, info.no_images)
