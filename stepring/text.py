"""Text to token ids and back, with the tokenizer that a daemon hands out."""

from collections.abc import Iterable, Mapping, Sequence

import grpc

from stepring.clean_up import CleanedUpDecoder, clean_up
from stepring.detokenizer import StreamingDecoder
from stepring.errors import StepringError
from stepring.tokenizer_backends import PythonTokenizer, RustTokenizer
from stepring.v1 import executor_pb2 as pb


class TextCodec:
    """Gives what transformers' tokenizer gives. Any thread may call it."""

    def __init__(self, files: pb.Tokenizer, *, trust_remote_code: bool = False) -> None:
        """`trust_remote_code` lets a tokenizer that is the model's own code run in this process."""
        self._tokenizer = (
            PythonTokenizer(files, trust_remote_code) if files.files else RustTokenizer(files)
        )
        self._cleans_up = files.clean_up_spaces
        self.special_ids = self._tokenizer.special_ids
        self.added_ids = self._tokenizer.added_ids  # by spelling, the special tokens among them
        self.encodes_in_python = isinstance(self._tokenizer, PythonTokenizer)
        self.defaults = files.defaults

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def spellings(self, words: Iterable[str]) -> list[pb.TokenIds]:
        """For `Sampling.bad_words`. A word has other tokens after a space."""
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = (tuple(self.encode(text, add_special_tokens=False)) for text in texts)
        return [pb.TokenIds(token_ids=ids) for ids in dict.fromkeys(encoded) if ids]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, object]],
        variables: Mapping[str, object] | None = None,
    ) -> list[int]:
        return self.encode(self.render_chat(messages, variables), add_special_tokens=False)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, object]],
        variables: Mapping[str, object] | None = None,
    ) -> str:
        """Applies the model's chat template, up to where the assistant's answer starts."""
        variables = variables or {}
        opens_answer = not variables.get("continue_final_message")
        try:
            return self._tokenizer.render(
                messages, {"add_generation_prompt": opens_answer, **variables}
            )
        except Exception as error:  # a template is a program, and can raise anything
            message = f"cannot apply the model's chat template: {error}"
            raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, message) from None

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        text = self._tokenizer.decode(token_ids, skip_special_tokens)
        return clean_up(text) if self._cleans_up else text

    def streaming_decoder(self, after: Sequence[int] = ()) -> StreamingDecoder:
        """For text that continues the tokens `after`, which can decide on a leading space."""
        return (CleanedUpDecoder if self._cleans_up else StreamingDecoder)(self._tokenizer, after)

    def verbatim_decoder(self) -> StreamingDecoder:
        """For text as a grammar sees it: no space is cleaned up, or taken off its start."""
        return StreamingDecoder(self._tokenizer, self._tokenizer.anchor_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be a part of a character."""
        return self._tokenizer.token_bytes(token_id)
