import argparse
import asyncio
import json
import logging
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import uvloop

from executor.cli.prompts import Prompt, read_prompts
from executor.cli.remote_code import add_trust_flag, keep_torch_out
from executor.cli.sampling_flags import add_sampling_flags, sampling_from
from executor.cli.target import add_target, peer_address, ranged, text, tls_of
from executor.model.template_file import read_template
from executor.tasks import background_tasks
from stepring import AsyncClient, Sampling, Scheduler, StepringError, TextCodec
from stepring._shared.image_limits import FIELD, MAX_IMAGE_BYTES, past_limits
from stepring.chat_template import with_template

# Enough to fill any batch, without holding a whole large file's requests in the scheduler.
MAX_AT_ONCE = 2048
LINK_TIMEOUT = 30
DOWN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
# Too short for a reader to notice, and it spares a CPU backend most of the cost of a step.
STREAM_INTERVAL = 0.05
OPTIONAL = "prompt_logprobs", "error"  # of the fields of an answer


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    text: str | None = None
    finish_reason: str | None = None
    prompt_logprobs: list[float] | None = None
    error: str | None = None


def run(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    add_target(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", metavar="PROMPT", type=text)
    source.add_argument(
        "--input",
        metavar="FILE",
        help="JSON Lines with `prompt` or `prompt_token_ids`, run as one batch; - for stdin",
    )
    add = parser.add_argument
    add("--prefill", metavar="ADDR", type=peer_address, help="a prefill instance; --target decodes")
    add("--lora", metavar="NAME", help="a loaded adapter")
    add("--chat", action="store_true", help="send each prompt as a user's message in a chat")
    add("--chat-template", metavar="FILE", help="a Jinja file for --chat, in place of the model's")
    add(
        "--image",
        metavar="FILE",
        type=_read_image,
        action="append",
        default=[],
        help="an image ahead of each prompt, which is then sent as a chat; may be repeated",
    )
    add(
        "--reconnect-timeout",
        metavar="S",
        type=ranged(float, 0, 10**6),
        default=30,
        help="seconds to wait for a daemon that has gone away to come back; default 30",
    )
    add("--json", action="store_true", help="print a JSON line for each input, in order")
    add_trust_flag(parser)
    add_sampling_flags(parser)
    flags = parser.parse_args(arguments)
    if flags.prompt_logprobs and not flags.json:
        parser.error("--prompt-logprobs needs --json")
    flags.chat |= bool(flags.image)
    if flags.chat_template is not None and not flags.chat:
        parser.error("--chat-template needs --chat")
    flags.chat_template = read_template(flags.chat_template)
    keep_torch_out(flags)
    logging.basicConfig(format="stepring generate: %(message)s")
    prompts = {0: flags.prompt} if flags.input is None else read_prompts(flags.input)
    return uvloop.run(_generate_all(flags, prompts))


def _read_image(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise argparse.ArgumentTypeError(f"{path} is over the limit of {MAX_IMAGE_BYTES} bytes")
    return data


async def _generate_all(flags: argparse.Namespace, prompts: dict[int, Prompt]) -> int:
    async def schedule(client: AsyncClient) -> Scheduler:
        name = f"stepring generate (pid {os.getpid()})"
        return await stack.enter_async_context(
            Scheduler(
                client,
                name=name,
                stream_interval=STREAM_INTERVAL,
                reconnect_timeout=flags.reconnect_timeout,
            )
        )

    async with AsyncExitStack() as stack, background_tasks() as spawn:
        client = await stack.enter_async_context(AsyncClient(flags.target, tls_of(flags)))
        scheduler, prefill = await schedule(client), None
        info = scheduler.info
        if why := past_limits(flags.image, info.limits.max_images, info.no_images):
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, f"{FIELD}: {why}", FIELD)
        if flags.prefill:
            peer = await stack.enter_async_context(AsyncClient(flags.prefill, tls_of(flags)))
            try:
                prefill = await schedule(peer)  # first, so that a mistyped address leaves no link
                await _link(client, flags.prefill)
            except StepringError as error:
                if error.code not in DOWN:
                    raise
                logging.warning("computing the prompts on the decode side: %s", error)
                prefill = None
        has_text = flags.bad_word or any(isinstance(each, str) for each in prompts.values())
        needs_text = bool(has_text) or not flags.json
        job = Job(flags, scheduler, prefill, await _codec(client, needs_text, flags))
        answers = {line: Answer() for line in prompts}
        tasks = {line: spawn(job.answer(prompts[line], answers[line])) for line in prompts}
        for line, answer in answers.items():
            await tasks[line]
            job.show(line, answer)
    return int(any(answer.error for answer in answers.values()))


async def _link(client: AsyncClient, peer: str) -> None:
    """The daemon would try a link for ever, so one that this made and that failed is removed."""
    is_new = all(each.peer != peer for each in await client.links())
    await client.link(peer)
    try:
        await client.wait_linked(peer, LINK_TIMEOUT)
    except StepringError:
        if is_new:
            await client.unlink(peer)
        raise


async def _codec(
    client: AsyncClient, required: bool, flags: argparse.Namespace
) -> TextCodec | None:
    try:
        files = with_template(await client.tokenizer(), flags.chat_template)
        return TextCodec(files, trust_remote_code=flags.trust_remote_code)
    except StepringError as error:
        if required or error.code != grpc.StatusCode.NOT_FOUND:
            raise
        return None


class Job:
    def __init__(
        self,
        flags: argparse.Namespace,
        scheduler: Scheduler,
        prefill: Scheduler | None,
        codec: TextCodec | None,
    ) -> None:
        self._flags = flags
        self._scheduler = scheduler
        self._prefill = prefill
        self._codec = codec
        self._sampling = sampling_from(flags, codec)
        self._turns = asyncio.Semaphore(MAX_AT_ONCE)
        self._streaming = flags.input is None and not flags.json
        self._streamed = ""

    async def answer(self, prompt: Prompt, answer: Answer) -> None:
        flags = self._flags
        sampling = Sampling(seed=secrets.randbits(64) if flags.seed is None else 0)
        sampling.MergeFrom(self._sampling)
        decode = self._codec.streaming_decoder() if self._codec and self._streaming else None
        try:
            async with (
                self._turns,
                aclosing(
                    self._scheduler.generate(
                        self._encode(prompt),
                        sampling,
                        ignore_eos=flags.ignore_eos,
                        lora=flags.lora,
                        images=flags.image,
                        prefill=self._prefill,
                    )
                ) as outputs,
            ):
                async for output in outputs:
                    if flags.prompt_logprobs and not answer.token_ids:
                        answer.prompt_logprobs = [each.logprob for each in output.prompt_logprobs]
                    answer.token_ids += output.token_ids
                    answer.finish_reason = output.finish_reason
                    if decode:
                        self._stream(decode, output.token_ids)
        except StepringError as error:
            answer.finish_reason, answer.error = "error", str(error)
        answer.text = self._codec.decode(answer.token_ids) if self._codec else None

    def show(self, line: int, answer: Answer) -> None:
        if self._flags.json:
            fields = {k: v for k, v in vars(answer).items() if v is not None or k not in OPTIONAL}
            print(json.dumps(fields), flush=True)
        elif answer.text or not (self._streaming and answer.error):
            print((answer.text or "")[len(self._streamed) :], flush=True)
        if answer.error:
            where = f"{self._flags.input}, line {line}: " if line else ""
            print(f"stepring generate: {where}{answer.error}", file=sys.stderr)

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        assert self._codec
        if images := self._flags.image:
            parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": prompt}]
            return self._codec.encode_chat([{"role": "user", "content": parts}])
        if self._flags.chat:
            return self._codec.encode_chat([{"role": "user", "content": prompt}])
        return self._codec.encode(prompt)

    def _stream(self, decode: Callable[[int], str], token_ids: list[int]) -> None:
        piece = "".join(map(decode, token_ids))
        self._streamed += piece
        print(piece, end="", flush=True)
