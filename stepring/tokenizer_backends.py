"""The two ways to run a daemon's tokenizer: as data, or by its Python class."""

import inspect
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
import tokenizers

from stepring.chat_template import ChatTemplates, Messages
from stepring.detokenizer import BROKEN
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb

Code = grpc.StatusCode
# Of `apply_chat_template`'s own parameters, those that a caller's variables may set.
CHAT_PARAMETERS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
DECODED_WITH_THE_GIL = 1024  # tokens
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = sorted(range(256), key=lambda byte: chr(byte) not in _ALPHABET)
_BYTE_OF = dict(zip(_ALPHABET, _BYTES, strict=True))


class _WholeTexts(dict[int, str]):
    """Filled as tokens come. Without a `decode`, a token's text may depend on those before it."""

    def __init__(self, decode: Callable[[list[int]], str] | None = None) -> None:
        self._decode = decode

    def __missing__(self, token_id: int) -> str:
        text = self._decode([token_id]) if self._decode else ""
        return self.setdefault(token_id, "" if BROKEN in text else text)


class _Backend(ABC):
    special_ids: frozenset[int]
    whole_texts: Mapping[int, str] = _WholeTexts()
    added_ids: Mapping[str, int]

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Without the usual clean-up of spaces."""

    @abstractmethod
    def spelling(self, token_id: int) -> str: ...

    def token_bytes(self, token_id: int) -> bytes:
        before = self._anchor_text
        text = self.decode([*self.anchor_ids, token_id], skip_special_tokens=False)
        if BROKEN in text or text == before:  # some decoders drop a part of a character
            spelling = self.spelling(token_id)
            if fallback := re.fullmatch(r"<0x(\w\w)>", spelling):
                return bytes.fromhex(fallback[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
            if max(spelling) <= "\xff":
                return spelling.encode("latin-1")
        return text.removeprefix(before).encode()

    def _find_anchor(self) -> None:
        """A text for a token to follow, since a decoder may strip the first one's space."""
        self.anchor_ids = self.encode("a", add_special_tokens=False)
        self._anchor_text = self.decode(self.anchor_ids, skip_special_tokens=False)


class RustTokenizer(_Backend):
    def __init__(self, files: pb.Tokenizer) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(files.tokenizer_json)
        except Exception as error:  # the library raises nothing more specific
            message = f"the model's tokenizer.json is damaged: {error}"
            raise StepringError(Code.DATA_LOSS, message) from None
        # Some files keep these from training, and would silently cut or pad a prompt.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = files.split_special_tokens
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.added_ids = {token.content: id_ for id_, token in added.items()}
        self.render = ChatTemplates(files).render
        if isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel):
            self.whole_texts = _WholeTexts(self._tokenizer.decode)
        self._find_anchor()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        batch = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if len(token_ids) > DECODED_WITH_THE_GIL:
            return str(self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens)[0])
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens))

    def spelling(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""


class _Chat(str):
    """Some tokenizers tell a template's special tokens from the same text in a message, so the
    text alone does not give a chat's tokens."""

    encode_whole: Callable[[], list[int]]


class PythonTokenizer(_Backend):
    """Only this imports transformers, and only for the few models that need it."""

    def __init__(self, files: pb.Tokenizer, trust_remote_code: bool) -> None:
        if files.remote_code and not trust_remote_code:
            raise StepringError(
                Code.FAILED_PRECONDITION,
                "the model's tokenizer is code of its own, which would run in this process; "
                "allow that with --trust-remote-code, or TextCodec's trust_remote_code",
            )
        from transformers import AutoTokenizer

        self._folder = TemporaryDirectory(prefix="stepring-tokenizer-")  # a class may read it later
        try:
            _write(files.files, Path(self._folder.name))
            # Encoding may change a tokenizer's state, and decoding must not wait for it.
            self._encoder, self._decoder = (
                AutoTokenizer.from_pretrained(
                    self._folder.name, trust_remote_code=files.remote_code
                )
                for _ in range(2)
            )
        except Exception as error:
            message = f"transformers cannot load the model's tokenizer here: {error}"
            raise StepringError(Code.FAILED_PRECONDITION, message) from None
        self._encoding = threading.Lock()
        self._templates = ChatTemplates(files) if files.chat_template else None
        self._raw = {"clean_up_tokenization_spaces": False} if files.clean_up_spaces else {}
        self._size = max(self._decoder.get_vocab().values()) + 1
        self.special_ids = frozenset(
            id_ for id_ in self._decoder.all_special_ids if not self.decode([id_])
        )
        # Not every class has a list of its added tokens.
        special = {self.spelling(id_): id_ for id_ in self.special_ids}
        self.added_ids = special | getattr(self._decoder, "get_added_vocab", dict)()
        self._find_anchor()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            with self._encoding:
                if isinstance(text, _Chat):
                    return text.encode_whole()
                return list(self._encoder.encode(text, add_special_tokens=add_special_tokens))
        except Exception as error:
            message = f"the model's tokenizer refuses the text: {error}"
            raise StepringError(Code.INVALID_ARGUMENT, message) from None

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        apply: Callable[..., Any] = self._encoder.apply_chat_template
        own = inspect.signature(apply).parameters.keys() - CHAT_PARAMETERS
        options = {name: value for name, value in variables.items() if name not in own}
        options.pop("chat_template", None)
        if self._templates:
            options["chat_template"] = self._templates.choose(variables)
        with self._encoding:
            chat = _Chat(apply(list(messages), tokenize=False, **options))
        chat.encode_whole = lambda: list(apply(list(messages), return_dict=False, **options))
        return chat

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        # A model's vocabulary is often padded past its tokenizer's.
        known = [id_ for id_ in token_ids if id_ < self._size]
        return str(
            self._decoder.decode(known, skip_special_tokens=skip_special_tokens, **self._raw)
        )

    def spelling(self, token_id: int) -> str:
        token = self._decoder.convert_ids_to_tokens(token_id) if token_id < self._size else ""
        return token.decode("latin-1") if isinstance(token, bytes) else str(token)


def _write(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} is no name of a file in a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
