"""Turns one choice's tokens into text, up to a stop string."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from stepring import Output
from stepring.detokenizer import StreamingDecoder
from stepring.gateway.logprobs import PackedToken, pack
from stepring.gateway.tools.reader import CallDelta

# A special token that a stop string names is held as a surrogate, which no text has.
MARKS = dict.fromkeys(range(0xD800, 0xE000))


@dataclass(slots=True)
class Delta:
    """A stretch of the choice `index`. Its text can lag behind its tokens."""

    index: int
    text: str = ""
    token_count: int = 0
    scored_tokens: list[PackedToken] = field(default_factory=list)  # if logprobs were asked for
    finish_reason: str | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0  # of `token_count`
    calls: Sequence[CallDelta] = ()


class WholeChoice:
    """Joins deltas, in time and memory that are linear in their number."""

    def __init__(self, index: int) -> None:
        self._joined = Delta(index)
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls: list[tuple[CallDelta, bytearray]] = []

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._joined.token_count += delta.token_count
        self._joined.scored_tokens += delta.scored_tokens
        self._joined.finish_reason = delta.finish_reason
        self._reasoning += delta.reasoning.encode()
        self._joined.reasoning_tokens += delta.reasoning_tokens
        for call in delta.calls:
            if call.id:
                self._calls.append((call, bytearray()))
            self._calls[-1][1].extend(call.arguments.encode())

    def take(self) -> Delta:
        joined, self._joined = self._joined, Delta(self._joined.index)
        joined.text, self._text = self._text.decode(), bytearray()
        joined.reasoning, self._reasoning = self._reasoning.decode(), bytearray()
        joined.calls = [replace(call, arguments=data.decode()) for call, data in self._calls]
        self._calls = []
        return joined


class Choice:
    """No stop string begins in the first `min_tokens`. Of special tokens it has those `shown`."""

    def __init__(
        self,
        index: int,
        decoder: StreamingDecoder,
        stops: Sequence[str],
        min_tokens: int = 0,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        self._index = index
        self._unstoppable_tokens = min_tokens
        self._shown = shown or {}
        self._decoder = decoder
        self._asked_stops = self._marked_stops = self._stops = stops
        self._marks: dict[str, str] = {}  # by the special token's spelling
        self._length = 0  # of the text so far, shown or held
        self._held = ""

    def before(self, first: Output) -> Iterator[Delta]:
        """What is to be said ahead of the first output. A finish reason ends the choice here."""
        return iter(())

    def take(self, output: Output) -> Delta:
        """Once a delta has a finish reason the choice is over, whatever the output's is."""
        is_plain = not (self._stops or self._shown or output.logprobs or output.finish_reason)
        if is_plain and len(output.token_ids) == 1:  # nearly every token
            return Delta(self._index, self._decoder(output.token_ids[0]), 1)
        delta = Delta(self._index, finish_reason=output.finish_reason)
        for position, id_ in enumerate(output.token_ids):
            delta.token_count += 1
            if output.logprobs:
                delta.scored_tokens.append(pack(id_, self._length, output.logprobs[position]))
            ending = output.finish_reason if position == len(output.token_ids) - 1 else None
            # A stop token is no more part of the text than a stop string.
            text = "" if ending == "stop" else self._shown.get(id_) or self._decoder(id_)
            if ending:
                text += self._decoder.held_back()
            self._length += len(text)
            if self._unstoppable_tokens > 0:
                self._unstoppable_tokens -= 1
                delta.text += text
                continue
            self._held += text
            if self._stops and self._ends_at_a_stop(id_):
                delta.finish_reason = "stop"
                break
        end = len(self._held) if delta.finish_reason else self._start_of_possible_stop()
        delta.text, self._held = delta.text + self._held[:end], self._held[end:]
        if self._marks:
            delta.text = delta.text.translate(MARKS)
        return delta

    def _ends_at_a_stop(self, last_id: int) -> bool:
        if last_id not in self._shown and (spelling := self._decoder.special_spelling(last_id)):
            self._held += self._mark(spelling)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held = self._held[: min(found)]
        return bool(found)

    def _mark(self, spelling: str) -> str:
        """Nothing, unless a stop string spells out all of the special token."""
        if spelling not in self._marks and any(spelling in stop for stop in self._marked_stops):
            self._marks[spelling] = mark = chr(min(MARKS) + len(self._marks))
            self._marked_stops = [stop.replace(spelling, mark) for stop in self._marked_stops]
            self._stops = [*self._asked_stops, *self._marked_stops]
        return self._marks.get(spelling, "")

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held) if self._stops else 0):
            rest = self._held[start:]
            if any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(self._held)
