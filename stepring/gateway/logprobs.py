"""Logprobs, kept packed until they are written, since their JSON is about ten times the size."""

import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NewType
from weakref import WeakKeyDictionary

from stepring import TextCodec
from stepring.v1 import executor_pb2 as pb

# Bytes, which the garbage collector need not visit and which keep no step's response alive.
PackedToken = NewType("PackedToken", bytes)
# The token's id, the offset of its text in the choice's, and whether it has logprobs.
HEAD = struct.Struct("II?")
# JSON has no infinity, and this is what OpenAI sends in its place.
LOWEST_LOGPROB = -9999.0


class Spelling(NamedTuple):
    """Of a token, as JSON."""

    text: str
    data: str


_spellings = WeakKeyDictionary[TextCodec, dict[int, Spelling]]()


def pack(token_id: int, offset: int, logprobs: pb.Logprobs | None) -> PackedToken:
    """A prompt's first token has no logprobs."""
    scores = b"" if logprobs is None else logprobs.SerializeToString()
    return PackedToken(HEAD.pack(token_id, offset, logprobs is not None) + scores)


class LogprobsWriter:
    """Gives JSON in fragments of one token each."""

    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec
        self._spellings = _spellings.setdefault(codec, {})

    def for_chat(self, tokens: Sequence[PackedToken]) -> Iterator[str]:
        yield from _array('{"content":', self._chat_entry, tokens)
        yield ',"refusal":null}'

    def for_completion(self, tokens: Sequence[PackedToken]) -> Iterator[str]:
        yield from _array('{"tokens":', self._text, tokens)
        yield from _array(',"token_logprobs":', _own_logprob, tokens)
        yield from _array(',"top_logprobs":', self._by_text, tokens)
        yield from _array(',"text_offset":', lambda each: str(HEAD.unpack_from(each)[1]), tokens)
        yield "}"

    def spelling(self, token_id: int) -> str:
        return self._spell(token_id).text

    def _chat_entry(self, token: PackedToken) -> str:
        own, *top = [
            f'"token":{spelling.text},"logprob":{logprob},"bytes":{spelling.data}'
            for spelling, logprob in self._scores(token)
        ]
        return f'{{{own},"top_logprobs":[{",".join([f"{{{each}}}" for each in top])}]}}'

    def _text(self, token: PackedToken) -> str:
        return self._spell(HEAD.unpack_from(token)[0]).text

    def _by_text(self, token: PackedToken) -> str:
        """Of tokens that are spelled alike, such as `a` and `<0x61>`, the likeliest."""
        if not HEAD.unpack_from(token)[2]:
            return "null"
        best: dict[str, float] = {}
        for (text, _), logprob in self._scores(token):
            best[text] = max(logprob, best.get(text, logprob))
        return f"{{{','.join([f'{text}:{logprob}' for text, logprob in best.items()])}}}"

    def _scores(self, token: PackedToken) -> list[tuple[Spelling, float]]:
        """The token's own, and then the likeliest."""
        logprobs = pb.Logprobs.FromString(token[HEAD.size :])
        ids = HEAD.unpack_from(token)[0], *logprobs.top_token_ids[:]
        scores = logprobs.logprob, *logprobs.top_logprobs[:]
        return [
            (self._spell(id_), max(LOWEST_LOGPROB, score))
            for id_, score in zip(ids, scores, strict=True)
        ]

    def _spell(self, token_id: int) -> Spelling:
        if not (spelling := self._spellings.get(token_id)):
            data = self._codec.token_bytes(token_id)
            try:
                text = data.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            spelling = Spelling(json.dumps(text), f"[{','.join(map(str, data))}]")
            self._spellings[token_id] = spelling
        return spelling


def _own_logprob(token: PackedToken) -> str:
    if not HEAD.unpack_from(token)[2]:
        return "null"
    return str(max(LOWEST_LOGPROB, pb.Logprobs.FromString(token[HEAD.size :]).logprob))


def _array(
    before: str, write: Callable[[PackedToken], str], tokens: Sequence[PackedToken]
) -> Iterator[str]:
    yield before + "["
    for position, token in enumerate(tokens):
        yield "," + write(token) if position else write(token)
    yield "]"
