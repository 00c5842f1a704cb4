"""Text to token ids and back, with the tokenizer that a daemon hands out."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import NoReturn

import grpc
import jinja2.sandbox
import tokenizers.decoders

from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb


class TextCodec:
    def __init__(self, files: pb.Tokenizer) -> None:
        self._files = files
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(files.tokenizer_json)
        except Exception as error:  # the library raises nothing more specific
            message = f"the model's tokenizer.json is damaged: {error}"
            raise StepringError(grpc.StatusCode.DATA_LOSS, message) from None
        # Some files keep these from training, and would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Applies the model's chat template, up to where the assistant's answer starts."""
        # These are the settings and helpers that the hub's templates are written for.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        jinja.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            template = jinja.from_string(self._files.chat_template or _refuse("there is none"))
            text = template.render(
                self._files.special_tokens, messages=messages, add_generation_prompt=True
            )
        except jinja2.TemplateError as error:
            message = f"cannot apply the model's chat template: {error}"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message) from None
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def streaming_decoder(self) -> Callable[[int], str]:
        """A function from each next token to its text, which holds back half a character."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token_id: stream.step(self._tokenizer, token_id) or ""


def _refuse(why: str) -> NoReturn:
    raise jinja2.TemplateError(why)
