"""Turns one choice's tokens into text, up to a stop string."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stepring import Output
from stepring.detokenizer import StreamingDecoder
from stepring.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class Token:
    id: int
    offset: int  # of its text in the choice's, in characters
    logprobs: pb.Logprobs | None


@dataclass
class Delta:
    """A stretch of the choice `index`. Its text can lag behind its tokens."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, index: int, decoder: StreamingDecoder, stops: Sequence[str]) -> None:
        self._index = index
        self._decoder = decoder
        self._stops = stops
        self._shown = 0
        self._held = ""

    def take(self, output: Output) -> Delta:
        """Once a delta has a finish reason the choice is over, whatever the output's is."""
        delta = Delta(self._index, finish_reason=output.finish_reason)
        for position, id_ in enumerate(output.token_ids):
            logprobs = output.logprobs[position] if output.logprobs else None
            delta.tokens.append(Token(id_, self._shown + len(self._held), logprobs))
            ending = output.finish_reason if position == len(output.token_ids) - 1 else None
            if ending != "stop":  # a stop token is no more part of the text than a stop string
                self._held += self._decoder(id_)
            if ending:
                self._held += self._decoder.held_back()
            if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
                self._held, delta.finish_reason = self._held[: min(found)], "stop"
                break
        end = len(self._held) if delta.finish_reason else self._start_of_possible_stop()
        delta.text, self._held = self._held[:end], self._held[end:]
        self._shown += end
        return delta

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held) if self._stops else 0):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return start
        return len(self._held)
