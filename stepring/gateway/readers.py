"""What each endpoint makes of a choice's outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stepring import Output, TextCodec
from stepring.gateway.choice import Choice, Delta
from stepring.gateway.echo import echo
from stepring.gateway.logprobs import pack
from stepring.gateway.routing import Job
from stepring.gateway.thinking import ThinkingReader, ThinkingRules
from stepring.gateway.tools.reader import CallReader, CallRules


@dataclass(frozen=True)
class CompletionReading:
    """What a request's choices have in common."""

    codec: TextCodec
    stops: Sequence[str]
    echoed: Sequence[str | None] = ()  # each choice's prompt, if that was a text
    is_only_echo: bool = False

    def begin(self, index: int, job: Job) -> "CompletionChoice":
        return CompletionChoice(index, job, self)


class CompletionChoice(Choice):
    def __init__(self, index: int, job: Job, reading: CompletionReading) -> None:
        codec, is_bound = reading.codec, job.sampling.HasField("grammar")
        decoder = codec.verbatim_decoder() if is_bound else codec.streaming_decoder(job.prompt)
        super().__init__(index, decoder, reading.stops, job.sampling.min_tokens)
        self._job = job
        self._reading = reading

    def before(self, first: Output) -> Iterator[Delta]:
        if echoed := self._reading.echoed:
            job, codec = self._job, self._reading.codec
            logprobs = first.prompt_logprobs if job.sampling.HasField("logprobs") else None
            for delta in echo(self._index, codec, job.prompt, echoed[self._index], logprobs):
                self._length += len(delta.text)
                yield delta
        if self._reading.is_only_echo:  # a job cannot ask for no token
            yield Delta(self._index, finish_reason="length")


@dataclass(frozen=True)
class ChatReading:
    """What a request's choices have in common."""

    codec: TextCodec
    stops: Sequence[str]
    thinking: ThinkingRules | None = None
    calls: CallRules | None = None
    markers: Mapping[int, str] = field(default_factory=dict)  # the special tokens of calls

    def begin(self, index: int, job: Job) -> Choice:
        if self.thinking or self.calls or job.sampling.HasField("grammar"):
            return ChatChoice(index, job, self)
        return Choice(index, self.codec.streaming_decoder(), self.stops, job.sampling.min_tokens)


class ChatChoice(Choice):
    """Its thinking, its text and its calls. Stop strings see only what follows the thinking."""

    def __init__(self, index: int, job: Job, reading: ChatReading) -> None:
        codec, is_exact = reading.codec, reading.calls or job.sampling.HasField("grammar")
        decoder = codec.verbatim_decoder() if is_exact else codec.streaming_decoder()
        super().__init__(index, decoder, reading.stops, job.sampling.min_tokens, reading.markers)
        self._thinking = reading.thinking and ThinkingReader(reading.thinking, codec)
        self._calls = reading.calls and CallReader(reading.calls)

    def take(self, output: Output) -> Delta:
        if self._thinking and not self._thinking.is_over:
            delta = self._take_with_thinking(output, self._thinking)
        else:
            delta = super().take(output)
        if calls := self._calls:
            delta.text, delta.calls = calls.take(delta.text, bool(delta.finish_reason))
            if calls.is_done or (calls.has_called and delta.finish_reason == "stop"):
                delta.finish_reason = "tool_calls"
        return delta

    def _take_with_thinking(self, output: Output, thinking: ThinkingReader) -> Delta:
        ids, logprobs = output.token_ids, output.logprobs
        text, count = thinking.take(ids, output.finish_reason)
        self._unstoppable_tokens -= count
        delta = super().take(Output(ids[count:], logprobs[count:], output.finish_reason))
        delta.reasoning, delta.reasoning_tokens = text, count
        delta.token_count += count
        delta.scored_tokens[:0] = map(pack, ids[:count], [0] * count, logprobs)
        return delta
