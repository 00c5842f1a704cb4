"""The bytes that each token adds to a text, which is all that a grammar needs of a tokenizer."""

import codecs
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128_digest

from stepring.v1.worker_pb2 import Vocabulary

# Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)
_LETTERS = {byte: byte for byte in _PRINTABLE} | dict(enumerate(_OTHERS, 0x100))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def describe(tokenizer: Any, size: int, eos_ids: Collection[int]) -> Vocabulary:
    if tokenizer is None:
        return Vocabulary(problem="the model has no tokenizer")
    if not (spell := _spelling(tokenizer)):
        return Vocabulary(problem="the model's tokenizer is neither byte-level nor SentencePiece")
    tokens, special = [b""] * size, {id_ for id_ in eos_ids if id_ < size}
    for piece, id_ in tokenizer.get_vocab().items():
        if id_ < size:
            tokens[id_] = spell(piece)
    for id_, added in tokenizer.added_tokens_decoder.items():
        if id_ < size:
            text = added.content
            if added.special or (text.startswith("<") and text.endswith(">")):
                special.add(id_)
                tokens[id_] = text.encode()
    vocabulary = Vocabulary(tokens=tokens, special_ids=sorted(special))
    vocabulary.digest = xxh3_128_digest(vocabulary.SerializeToString())
    return vocabulary


def _spelling(tokenizer: Any) -> Callable[[str], bytes] | None:
    """By how it joins pieces, since a tokenizer that is Python code has no decoder to look at."""
    for space, spell in ("Ġ", _from_byte_level), ("▁", _from_sentence_piece):
        with suppress(Exception):  # such code may raise anything for a piece that it lacks
            if tokenizer.convert_tokens_to_string(["a", "a", f"{space}a"]) == "aa a":
                return spell
    return None


def _from_byte_level(piece: str) -> bytes:
    try:
        return codecs.charmap_encode(piece, "strict", _LETTERS)[0]
    except UnicodeEncodeError:
        return piece.encode()  # an added token, which the decoder leaves as it is


def _from_sentence_piece(piece: str) -> bytes:
    if byte := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()
