"""OpenAI's shapes for an answer, whole and in chunks.

They are written as text, since one call of a JSON encoder on a whole answer could take seconds.
"""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from stepring import TextCodec
from stepring.gateway.choice import Delta
from stepring.gateway.logprobs import LogprobsWriter
from stepring.gateway.tools.reader import CallDelta

_quoted = partial(json.dumps, ensure_ascii=False)
_escaped: Callable[[str], str] = json.encoder.encode_basestring_ascii


class ResponseBuilder(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str
    around_text: tuple[str, str]  # in a chunk that has nothing else

    def __init__(self, model: str, codec: TextCodec, prompt_tokens: int, logprobs: bool) -> None:
        self._head = (
            f'"id":"{self.id_prefix}-{uuid.uuid4().hex}","created":{int(time.time())},'
            f'"model":{json.dumps(model)}'
        )
        self._logprobs_writer = LogprobsWriter(codec)
        self._has_logprobs = logprobs
        self.prompt_tokens = prompt_tokens
        self._completion_tokens = self._reasoning_tokens = 0
        self._chunk_start = f'{{{self._head},"object":"{self.chunk_kind}","choices":['
        self._before_text: dict[int, str] = {}  # for each choice that has begun
        self._after_text = self.around_text[1] + ',"logprobs":null,"finish_reason":null}]}'

    def whole(self, deltas: Iterable[Delta]) -> Iterator[str]:
        """In fragments that each take little work."""
        yield f'{{{self._head},"object":"{self.whole_kind}","choices":['
        for position, delta in enumerate(deltas):
            yield "," if position else ""
            self._count(delta)
            yield from self._choice(delta, self._whole_text(delta))
        yield f'],"usage":{self._usage()}}}'

    def chunk(self, delta: Delta) -> str:
        """Escaped to ASCII, since clients split lines at more characters than the standard does."""
        self._count(delta)
        before = self._before_text.get(index := delta.index)
        has_more = self._has_logprobs or delta.finish_reason or delta.reasoning or delta.calls
        if before and delta.text and not has_more:  # nearly every token
            return f"{before}{_escaped(delta.text)}{self._after_text}"
        self._before_text[index] = f'{self._chunk_start}{{"index":{index},{self.around_text[0]}'
        choice = "".join(self._choice(delta, self._chunk_text(delta, is_first=not before)))
        return f"{self._chunk_start}{choice}]}}"

    def usage_chunk(self) -> str:
        return f'{self._chunk_start}],"usage":{self._usage()}}}'

    def _count(self, delta: Delta) -> None:
        self._completion_tokens += delta.token_count
        self._reasoning_tokens += delta.reasoning_tokens

    def _choice(self, delta: Delta, text: str) -> Iterator[str]:
        yield f'{{"index":{delta.index},{text},"logprobs":'
        yield from self._logprobs(delta) if self._has_logprobs else ["null"]
        reason = f'"{delta.finish_reason}"' if delta.finish_reason else "null"
        yield f',"finish_reason":{reason}}}'

    def _usage(self) -> str:
        prompt, completion = self.prompt_tokens, self._completion_tokens
        return (
            f'{{"prompt_tokens":{prompt},"completion_tokens":{completion},'
            f'"total_tokens":{prompt + completion}{self._usage_details()}}}'
        )

    def _usage_details(self) -> str:
        return ""

    @abstractmethod
    def _whole_text(self, delta: Delta) -> str: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta, is_first: bool) -> str: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Iterator[str]: ...


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    around_text = '"text":', ""

    def _whole_text(self, delta: Delta) -> str:
        return f'"text":{_quoted(delta.text)}'

    def _chunk_text(self, delta: Delta, is_first: bool) -> str:
        return f'"text":{_escaped(delta.text)}'

    def _logprobs(self, delta: Delta) -> Iterator[str]:
        return self._logprobs_writer.for_completion(delta.scored_tokens)


class ChatResponseBuilder(ResponseBuilder):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    around_text = '"delta":{"content":', "}"

    def __init__(
        self,
        model: str,
        codec: TextCodec,
        prompt_tokens: int,
        logprobs: bool,
        may_think: bool = False,
        may_call: bool = False,
    ) -> None:
        super().__init__(model, codec, prompt_tokens, logprobs)
        self._may_think = may_think
        self._may_call = may_call

    def _whole_text(self, delta: Delta) -> str:
        content = _quoted(delta.text) if delta.text or not delta.calls else "null"
        more = _reasoning_and_calls(delta, _quoted, is_indexed=False)
        return f'"message":{{"role":"assistant","content":{content}{more},"refusal":null}}'

    def _chunk_text(self, delta: Delta, is_first: bool) -> str:
        role = '"role":"assistant",' if is_first else ""
        # Clients join the contents, which must stay null for an answer that is only calls.
        content = _escaped(delta.text) if delta.text or not self._may_call else "null"
        more = _reasoning_and_calls(delta, _escaped, is_indexed=True)
        return f'"delta":{{{role}"content":{content}{more}}}'

    def _logprobs(self, delta: Delta) -> Iterator[str]:
        return self._logprobs_writer.for_chat(delta.scored_tokens)

    def _usage_details(self) -> str:
        details = f',"completion_tokens_details":{{"reasoning_tokens":{self._reasoning_tokens}}}'
        return details if self._may_think else ""


def _reasoning_and_calls(delta: Delta, quote: Callable[[str], str], is_indexed: bool) -> str:
    text = ""
    if delta.reasoning:  # under vLLM's name, and under DeepSeek's
        reasoning = quote(delta.reasoning)
        text += f',"reasoning":{reasoning},"reasoning_content":{reasoning}'
    if delta.calls:
        text += f',"tool_calls":[{",".join(_call(c, quote, is_indexed) for c in delta.calls)}]'
    return text


def _call(call: CallDelta, quote: Callable[[str], str], is_indexed: bool) -> str:
    index = f'"index":{call.index},' if is_indexed else ""
    head = f'"id":"{call.id}","type":"function",' if call.id else ""
    name = f'"name":{quote(call.name)},' if call.id else ""
    return f'{{{index}{head}"function":{{{name}"arguments":{quote(call.arguments)}}}}}'
