"""llguidance's parsers, and the compiled form that they are made from."""

import re
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from xxhash import xxh3_128

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Vocabulary
from workers.errors import Refusal

FIELD = "sampling.grammar"
_SEAL_BYTES = 16
_MAX_CAUSE = 500
_LIMITS = LLParserLimits(verbose_errors=False)
_PASSED_A_LIMIT = re.compile(r"(?i)too (many|large|big|complex|deep)|limit|fuel|max is")
_tokenizers: dict[bytes, LLTokenizer] = {}  # a process has one model


def tokenizer_for(vocabulary: Vocabulary) -> LLTokenizer:
    """The first call builds it, and holds the GIL for up to a second. Forks inherit it.

    Its end token is a further one past the vocabulary, so that each sequence may have its own.
    """
    if vocabulary.digest not in _tokenizers:
        # No grammar forces its bytes, so llguidance never asks this to encode a text.
        wrapper: Any = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=vocabulary.tokens[:],
            special_token_ids=vocabulary.special_ids[:],
            eos_token_id=None,
            bos_token_id=None,
        )
        _tokenizers[vocabulary.digest] = LLTokenizer(wrapper)
    return _tokenizers[vocabulary.digest]


def new_matcher(lark: str, vocabulary: Vocabulary) -> LLMatcher:
    """It holds no GIL meanwhile. A matcher keeps its first error, and raises none."""
    # Forcing would work through all the bytes that are certain at once, however many they are.
    grammar = LLMatcher.grammar_from_lark(lark + '\n%llguidance {"no_forcing": true}\n')
    return LLMatcher(tokenizer_for(vocabulary), grammar, log_level=0, limits=_LIMITS)


def check(matcher: LLMatcher, field: str = FIELD) -> None:
    if not matcher.is_error():
        return
    # What follows the cause quotes the grammar or the parser's state.
    cause = re.split(r"\n\s*(?:\d+ \||<state>|<non-verbose>)", matcher.get_error())[0]
    cause = " ".join(cause.split())[:_MAX_CAUSE]
    if not field.endswith("context_free"):  # then the place is in no text that the user wrote
        cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    if cause.startswith("NoExtension"):
        raise Refusal(field, "no token can continue the text")
    is_limit = _PASSED_A_LIMIT.search(cause)
    raise Refusal(
        field, cause, pb.CODE_RESOURCE_EXHAUSTED if is_limit else pb.CODE_INVALID_ARGUMENT
    )


def seal(lark: str, vocabulary: Vocabulary) -> bytes:
    """Marks a grammar that has passed its trial. That guards against mistakes, not forgeries."""
    body = lark.encode()
    return _seal_of(body, vocabulary) + body


def unseal(compiled: bytes, vocabulary: Vocabulary) -> tuple[bytes, str]:
    """Gives its seal, which names it, and its text."""
    found, body = compiled[:_SEAL_BYTES], compiled[_SEAL_BYTES:]
    if vocabulary.problem or found != _seal_of(body, vocabulary):
        raise Refusal(f"{FIELD}.compiled", "is not from CompileGrammar for this model's tokenizer")
    return found, body.decode(errors="replace")


def _seal_of(body: bytes, vocabulary: Vocabulary) -> bytes:
    state = xxh3_128(vocabulary.digest)
    state.update(body)
    return state.digest()
