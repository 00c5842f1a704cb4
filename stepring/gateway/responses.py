"""OpenAI's shapes for an answer, whole and in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from stepring import TextCodec
from stepring.gateway.choice import Delta, Token

Json = dict[str, object]
# JSON has no infinity, and this is what OpenAI sends in its place.
LOWEST_LOGPROB = -9999.0


class ResponseBuilder(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    continues_prompt: bool

    def __init__(self, model: str, codec: TextCodec, prompt_tokens: int, logprobs: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._codec = codec
        self._has_logprobs = logprobs
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._begun: set[int] = set()

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta, self._whole_text(delta)) for delta in deltas]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        choice = self._choice(delta, self._chunk_text(delta))
        self._begun.add(delta.index)
        return {**self._head, "object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _choice(self, delta: Delta, text: Json) -> Json:
        self._completion_tokens += len(delta.tokens)
        return {
            "index": delta.index,
            **text,
            "logprobs": self._logprobs(delta.tokens) if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _scores(self, token: Token) -> Iterator[tuple[bytes, float]]:
        """The token's own, and then the likeliest."""
        assert token.logprobs
        top = zip(token.logprobs.top_token_ids, token.logprobs.top_logprobs, strict=True)
        for id_, logprob in ((token.id, token.logprobs.logprob), *top):
            yield self._codec.token_bytes(id_), max(LOWEST_LOGPROB, logprob)

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json: ...


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    continues_prompt = True

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    _chunk_text = _whole_text

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        rows = [[(_spell(data), score) for data, score in self._scores(each)] for each in tokens]
        return {
            "tokens": [row[0][0] for row in rows],
            "token_logprobs": [row[0][1] for row in rows],
            "top_logprobs": [dict(row) for row in rows],
            "text_offset": [token.offset for token in tokens],
        }


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    continues_prompt = False

    def _whole_text(self, delta: Delta) -> Json:
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def _chunk_text(self, delta: Delta) -> Json:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        return {"delta": {**role, "content": delta.text}}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        content = []
        for token in tokens:
            own, *top = (
                {"token": _spell(data), "logprob": score, "bytes": list(data)}
                for data, score in self._scores(token)
            )
            content.append({**own, "top_logprobs": top})
        return {"content": content, "refusal": None}


def _spell(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
