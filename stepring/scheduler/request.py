"""A request as the scheduler tracks it, and what its caller gets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import grpc

from stepring.errors import StepringError
from stepring.scheduler.block_pool import hash_blocks, hash_root
from stepring.scheduler.usage import Usage
from stepring.v1 import executor_pb2 as pb

# For a step's size. It keeps a step that adds many sequences well within a message.
IMAGE_BYTES_PER_TOKEN = 32


@dataclass(slots=True)  # not frozen, which would make it several times as slow to build
class Output:
    """The tokens that one step added, or several if the reader is behind.

    The last output of a request has its finish reason. The first has all of its prompt's logprobs,
    if it asked: one for each token but the first.
    """

    token_ids: list[int]
    logprobs: list[pb.Logprobs]
    finish_reason: Literal["stop", "length"] | None
    weights_fingerprint: str = ""  # of the weights that gave the tokens
    prompt_logprobs: Sequence[pb.Logprobs] = ()
    image_tokens: int = 0  # in the first: how much longer its images have made the prompt


@dataclass(frozen=True)
class PromptImage:
    file: bytes = field(repr=False)
    digest: bytes  # of the file
    offset: int
    length: int

    @property
    def key(self) -> bytes:
        return self.digest + self.offset.to_bytes(4)


@dataclass(frozen=True)
class Handover:
    """What a prefill scheduler gives a decode scheduler for one request. It can be pickled."""

    failure: str | None = None  # why there is nothing to pull, and decode has to compute the prompt
    peer: str = ""
    handle: str = ""
    token_ids: list[int] = field(default_factory=list)  # the first token
    logprobs: list[pb.Logprobs] = field(default_factory=list)
    asked: bytes = b""  # a digest of the prompt and the sampling
    request_id: int = 0
    weights_fingerprint: str = ""
    prompt_logprobs: Sequence[pb.Logprobs] = ()


@dataclass(slots=True, eq=False)
class Request:
    id: int
    token_ids: list[int]  # the prompt, and the output that has come back
    prompt_length: int
    max_length: int
    sampling: pb.Sampling
    deliver: Callable[[Output | StepringError], None]
    adapter: pb.Adapter | None = None
    cache_salt: str = ""
    images: tuple[PromptImage, ...] = ()
    weights_fingerprint: str = ""  # of the weights that it last ran on
    is_pinned: bool = False  # to those, even while it has no output
    prompt_logprobs: list[pb.Logprobs] | None = None  # those so far, while it is owed them
    on_export: Callable[[str], None] | None = None  # if set, its prompt's KV is exported
    handover: Handover | None = None  # if set, its prompt's KV is yet to be pulled
    batch: int = 0  # of those that can overlap
    computed_tokens: int = 0  # that will have KV once the steps in flight have run, drafts aside
    written_tokens: int = 0  # that have KV whatever becomes of those steps
    blocks: list[int] = field(default_factory=list)
    host_blocks: list[int] = field(default_factory=list)  # hold its KV while it is swapped out
    block_hashes: list[bytes] = field(default_factory=list)
    cached_blocks: int = 0  # leading blocks that the prefix cache has been told of
    strikes: int = 0  # faults in a row that struck while it was running
    length_at_strike: int = 0
    usage: Usage | None = None  # its caller's
    was_admitted: bool = False

    @property
    def adapter_digest(self) -> str:
        return self.adapter.digest if self.adapter else ""

    @property
    def size(self) -> int:
        """What it takes to add it to the workers, in tokens."""
        image_bytes = sum(len(image.file) for image in self.images)
        return len(self.token_ids) + image_bytes // IMAGE_BYTES_PER_TOKEN

    @property
    def has_output(self) -> bool:
        return len(self.token_ids) > self.prompt_length

    @property
    def has_begun(self) -> bool:
        return self.has_output or bool(self.strikes or self.host_blocks)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """By the workers' rule, for output that they have not seen."""
        if self.has_output:
            if self.token_ids[-1] in self.sampling.stop_token_ids:
                return "stop"
            if len(self.token_ids) >= self.max_length:
                return "length"
        return None

    def extend_block_hashes(self, blocks: int, block_size: int) -> None:
        hashes = self.block_hashes
        previous = hashes[-1] if hashes else hash_root(self.adapter_digest, self.cache_salt)
        rest = self.token_ids[len(hashes) * block_size : blocks * block_size]
        marks: dict[int, bytes] = {}
        for image in self.images:  # each goes into its first block, and so into all that follow
            index = image.offset // block_size - len(hashes)
            marks[index] = marks.get(index, b"") + image.key
        hashes += hash_blocks(previous, rest, block_size, marks)

    def take_prompt_logprobs(self) -> Sequence[pb.Logprobs]:
        """For its first output. No worker computes them again after that."""
        entries, self.prompt_logprobs = self.prompt_logprobs, None
        self.sampling.ClearField("prompt_logprobs")
        return entries or ()

    def add_to(self, step: pb.Step) -> None:
        step.new_sequences.add(
            id=self.id,
            token_ids=self.token_ids,
            prompt_length=self.prompt_length,
            computed_tokens=self.written_tokens,
            block_ids=self.blocks,
            sampling=self.sampling,
            adapter=self.adapter,
            images=[
                pb.Image(file=it.file, offset=it.offset, length=it.length) for it in self.images
            ],
        )


def make_request(
    id_: int,
    prompt: Sequence[int],
    generated: Sequence[int],
    sampling: pb.Sampling,
    info: pb.Info,
    deliver: Callable[[Output | StepringError], None],
    **extras: Any,
) -> Request:
    """Raises if it can never run on this daemon."""
    max_length = length_limit(prompt, sampling, info)
    bounded = pb.Sampling()
    bounded.CopyFrom(sampling)
    bounded.max_tokens = max_length - len(prompt)
    bounded.min_tokens = min(bounded.min_tokens, bounded.max_tokens)
    token_ids = [*prompt, *generated]
    request = Request(id_, token_ids, len(prompt), max_length, bounded, deliver, **extras)
    if generated:
        bounded.ClearField("prompt_logprobs")
    elif bounded.HasField("prompt_logprobs"):
        request.prompt_logprobs = []
    return request


def longest_sequence(info: pb.Info) -> int:
    """That fits both the model and the KV cache, where its last token needs no room."""
    return min(info.model.max_model_len, info.kv.device_blocks * info.kv.block_size + 1)


def length_limit(prompt: Sequence[int], sampling: pb.Sampling, info: pb.Info) -> int:
    """The length at which the request stops. Raises if it can never run on this daemon."""
    model, capacity = info.model, info.kv.device_blocks * info.kv.block_size
    if not prompt:
        raise _invalid("the prompt is empty")
    if len(prompt) >= model.max_model_len:
        raise _invalid(
            f"the prompt has {len(prompt)} tokens, which leaves no room for output within the "
            f"model's limit of {model.max_model_len}"
        )
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < model.vocab_size:
            raise _invalid(f"token {token} is outside the vocabulary of {model.vocab_size}")
    # The last token is never computed, so it needs no room.
    wanted = sampling.max_tokens or max(1, capacity + 1 - len(prompt))
    limit = min(len(prompt) + wanted, model.max_model_len)
    if limit - 1 > capacity:
        raise StepringError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"{len(prompt)} prompt tokens and {limit - len(prompt)} more do not fit in the KV "
            f"cache of {capacity} tokens; ask for fewer, or give the daemon more --kv-blocks",
        )
    return limit


def _invalid(message: str) -> StepringError:
    return StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, "token_ids")
