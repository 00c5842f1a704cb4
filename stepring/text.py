"""Text to token ids and back, with the tokenizer that a daemon hands out."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import NoReturn

import grpc
import jinja2.sandbox
import tokenizers

from stepring.detokenizer import BROKEN, StreamingDecoder
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb

# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET)
_BYTE_OF = dict(zip(_ALPHABET, _BYTES, strict=True))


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
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self._anchor = self._encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._encode(text, add_special_tokens)

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, object] | None = None
    ) -> list[int]:
        return self.encode(self.render_chat(messages, variables), add_special_tokens=False)

    def render_chat(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, object] | None = None
    ) -> str:
        """Applies the model's chat template, up to where the assistant's answer starts."""
        context = {**self._files.special_tokens, "add_generation_prompt": True, **(variables or {})}
        try:
            return self._template.render(context, messages=messages)
        except Exception as error:  # a template is a program, and can raise anything
            message = f"cannot apply the model's chat template: {error}"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message) from None

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids)))

    def streaming_decoder(self, after: Sequence[int] = ()) -> StreamingDecoder:
        """For text that continues the tokens `after`, which can decide on a leading space."""
        return StreamingDecoder(self, after)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be a part of a character."""
        text = self._tokenizer.decode([*self._anchor, token_id], skip_special_tokens=False)
        if BROKEN in text:
            spelling = self._tokenizer.id_to_token(token_id) or ""
            if fallback := re.fullmatch(r"<0x(\w\w)>", spelling):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
        return str(text).removeprefix(self.decode(self._anchor)).encode()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        batch = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    @cached_property
    def _template(self) -> jinja2.Template:
        # These are the settings and helpers that the hub's templates are written for.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        jinja.globals.update(raise_exception=_refuse, strftime_now=_now)
        return jinja.from_string(self._files.chat_template or _refuse("there is none"))


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(why: str) -> NoReturn:
    raise jinja2.TemplateError(why)
