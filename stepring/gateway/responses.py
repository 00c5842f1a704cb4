"""OpenAI's shapes for an answer, whole and in chunks.

They are written as text, since one call of a JSON encoder on a whole answer could take seconds.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from stepring import TextCodec
from stepring.gateway.choice import Delta
from stepring.gateway.logprobs import LogprobsWriter


class ResponseBuilder(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    continues_prompt: bool

    def __init__(self, model: str, codec: TextCodec, prompt_tokens: int, logprobs: bool) -> None:
        self._head = (
            f'"id":"{self.id_prefix}-{uuid.uuid4().hex}","created":{int(time.time())},'
            f'"model":{json.dumps(model)}'
        )
        self._logprobs_writer = LogprobsWriter(codec)
        self._has_logprobs = logprobs
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = 0
        self._begun: set[int] = set()

    def whole(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """In fragments that each take little work."""
        yield f'{{{self._head},"object":"{self.whole_kind}","choices":['
        for position, delta in enumerate(deltas):
            yield "," if position else ""
            text = json.dumps(delta.text, ensure_ascii=False)
            yield from self._choice(delta, self._whole_text(text))
        yield f'],"usage":{self._usage()}}}'

    def chunk(self, delta: Delta) -> str:
        # Escaped to ASCII, since clients split lines at more characters than the standard does.
        text = self._chunk_text(json.dumps(delta.text), is_first=delta.index not in self._begun)
        self._begun.add(delta.index)
        choice = "".join(self._choice(delta, text))
        return f'{{{self._head},"object":"{self.chunk_kind}","choices":[{choice}]}}'

    def usage_chunk(self) -> str:
        return f'{{{self._head},"object":"{self.chunk_kind}","choices":[],"usage":{self._usage()}}}'

    def _choice(self, delta: Delta, text: str) -> Iterator[str]:
        self._completion_tokens += delta.token_count
        yield f'{{"index":{delta.index},{text},"logprobs":'
        yield from self._logprobs(delta) if self._has_logprobs else ["null"]
        reason = f'"{delta.finish_reason}"' if delta.finish_reason else "null"
        yield f',"finish_reason":{reason}}}'

    def _usage(self) -> str:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return (
            f'{{"prompt_tokens":{prompt},"completion_tokens":{completion},'
            f'"total_tokens":{prompt + completion}}}'
        )

    @abstractmethod
    def _whole_text(self, quoted: str) -> str: ...

    @abstractmethod
    def _chunk_text(self, quoted: str, is_first: bool) -> str: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Iterator[str]: ...


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    continues_prompt = True

    def _whole_text(self, quoted: str) -> str:
        return f'"text":{quoted}'

    def _chunk_text(self, quoted: str, is_first: bool) -> str:
        return f'"text":{quoted}'

    def _logprobs(self, delta: Delta) -> Iterator[str]:
        return self._logprobs_writer.for_completion(delta.scored_tokens)


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    continues_prompt = False

    def _whole_text(self, quoted: str) -> str:
        return f'"message":{{"role":"assistant","content":{quoted},"refusal":null}}'

    def _chunk_text(self, quoted: str, is_first: bool) -> str:
        role = '"role":"assistant",' if is_first else ""
        return f'"delta":{{{role}"content":{quoted}}}'

    def _logprobs(self, delta: Delta) -> Iterator[str]:
        return self._logprobs_writer.for_chat(delta.scored_tokens)
