"""Turns a child's output into whole lines, at a rate that cannot crowd out the steps."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

MAX_LINE_BYTES = 16384
BURST_LINES = 2000
LINES_PER_SECOND = 200
TAIL_LINES = 15
# A line that is still unfinished after this long is passed on as it is.
UNFINISHED_LINE_SECONDS = 5.0


class LogPipe:
    """All that one child prints. Lines past the rate are dropped, and `lost` counts them."""

    def __init__(self, emit: Callable[[str, str], object]) -> None:
        """`emit` takes the stream's name and a line."""
        self.lost = 0
        self._emit = emit
        self._tail: deque[bytes] = deque(maxlen=TAIL_LINES)
        self._allowance = float(BURST_LINES)
        self._refilled = time.monotonic()
        self._unreported = 0

    @property
    def last_words(self) -> str:
        """To go behind an error."""
        lines = "".join(f"\n  {_text(line)}" for line in self._tail)
        return lines and f"; its last lines:{lines}"

    def add(self, stream: str, lines: list[bytes]) -> None:
        now = time.monotonic()
        earned = (now - self._refilled) * LINES_PER_SECOND
        self._allowance, self._refilled = min(BURST_LINES, self._allowance + earned), now
        kept = lines[: int(self._allowance)]
        self._allowance -= len(kept)
        if kept and self._unreported:
            self._emit(stream, f"[{self._unreported} lines dropped: too much output]")
            self._unreported = 0
        for line in kept:
            self.lost += len(line) > MAX_LINE_BYTES
            self._emit(stream, _text(line))
        self._unreported += len(lines) - len(kept)
        self.lost += len(lines) - len(kept)
        self._tail.extend(lines[-TAIL_LINES:])


class LineSplitter(asyncio.Protocol):
    """Reads one of the child's pipes."""

    def __init__(self, stream: str, output: LogPipe) -> None:
        self.closed = asyncio.Event()
        self._stream = stream
        self._output = output
        self._unfinished = b""
        self._flush_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        # Progress bars end their lines with a carriage return.
        *lines, rest = (self._unfinished + data).replace(b"\r", b"\n").split(b"\n")
        self._unfinished = rest[: MAX_LINE_BYTES + 1]
        if lines := list(filter(None, lines)):
            self._output.add(self._stream, lines)
        if self._flush_timer:
            self._flush_timer.cancel()
        if rest:
            loop = asyncio.get_running_loop()
            self._flush_timer = loop.call_later(UNFINISHED_LINE_SECONDS, self._flush)

    def connection_lost(self, exc: Exception | None) -> None:
        self._flush()
        self.closed.set()

    def _flush(self) -> None:
        self.data_received(b"\n")


def _text(line: bytes) -> str:
    cut = " [cut]" if len(line) > MAX_LINE_BYTES else ""
    return line[:MAX_LINE_BYTES].decode(errors="backslashreplace") + cut
