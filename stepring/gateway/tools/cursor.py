"""Reads a text that comes in pieces, in time that is linear in its length.

Each method is a generator that yields when it needs more text, so a parser is written as if it
had the whole. The result does not depend on where the text was cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

MAX_MATCH_CHARACTERS = 512
IN_A_STRING = regex.compile(r'"|\\.?', regex.DOTALL)
# The last two are no JSON, and show that a model has left an object unclosed.
OUTSIDE_OF_STRINGS = regex.compile(r'["{}<`]')


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # that has come and is not yet read
        self.has_ended = False

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def match(self, pattern: regex.Pattern) -> Reading[regex.Match | None]:
        """Takes what matches. No match of the pattern may be the start of a longer one."""
        while True:
            found = pattern.match(self.text[:MAX_MATCH_CHARACTERS], partial=True)
            if found and not found.partial:
                self.take(found.end())
                return found
            if not found or self.has_ended or len(self.text) >= MAX_MATCH_CHARACTERS:
                return None
            yield

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Takes the text before the marker. False if it ends without one."""
        while (at := self.text.find(marker)) < 0 and not self.has_ended:
            sink(self.take(self._start_of_possible(marker)))
            yield
        sink(self.take(at if at >= 0 else len(self.text)))
        return at >= 0

    def json_object(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Takes one, or the rest of one that is open. False if it is never closed."""
        at, is_in_string = 0, False
        while True:
            found = (IN_A_STRING if is_in_string else OUTSIDE_OF_STRINGS).search(self.text, at)
            if not found or found[0] == "\\":  # what that escapes is yet to come
                sink(self.take(found.start() if found and not self.has_ended else len(self.text)))
                if self.has_ended:
                    return False
                at = 0
                yield
                continue
            if found[0] in "<`":
                sink(self.take(found.start()))
                return False
            at = found.end()
            is_in_string ^= found[0] == '"'
            depth += (found[0] == "{") - (found[0] == "}")
            if not depth:
                sink(self.take(at))
                return True

    def _start_of_possible(self, marker: str) -> int:
        at = max(0, len(self.text) - len(marker) + 1)
        while (at := self.text.find(marker[0], at)) >= 0:
            if marker.startswith(self.text[at:]):
                return at
            at += 1
        return len(self.text)
