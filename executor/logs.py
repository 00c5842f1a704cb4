"""The log of the daemon or the gateway, which is never in the way of a step or a request."""

import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

BACKLOG_LINES = 4096
FLUSH_TIMEOUT = 2.0
LEVELS = ("debug", "info", "warning", "error")
CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), 127)}

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


class Sink:
    """Writes to stderr from a thread, so that a stalled reader costs lines and not steps."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(BACKLOG_LINES)
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def note_loss(self, _: WrappedLogger, __: str, event: EventDict) -> EventDict:
        if self._dropped:
            event["lines_dropped_before"] = self._dropped
        return event

    def info(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    debug = warning = error = info

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=FLUSH_TIMEOUT)
            self._thread.join(FLUSH_TIMEOUT)

    def _write(self) -> None:
        # Its own file object: blocked inside sys.stderr, this thread would block the exit too.
        with open(2, "w", errors="backslashreplace", closefd=False) as stderr, suppress(OSError):
            for line in iter(self._lines.get, None):
                print(line, file=stderr, flush=True)


class _LibraryRecords(logging.Handler):
    """What asyncio, gRPC and the public package log, which would otherwise be plain text."""

    def emit(self, record: logging.LogRecord) -> None:
        levels = logging.ERROR, logging.WARNING, logging.INFO
        level = next((each for each in levels if record.levelno >= each), logging.DEBUG)
        is_ours = record.name.partition(".")[0] == "stepring"
        fields = getattr(record, "fields", {}) if is_ours else {"library": record.name}
        log.log(level, self.format(record), **fields)


def _escape_controls(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
    """Keeps what workers and schedulers say from steering the terminal."""
    return {
        k: v.translate(CONTROL_CHARACTERS) if isinstance(v, str) else v for k, v in event.items()
    }


def logging_to_stderr(log_format: str | None, level: str = "info") -> AbstractContextManager[None]:
    """JSON for a service, and readable on a terminal."""
    terminal = sys.stderr.isatty()
    processors: list[Processor]
    if log_format == "text" or (log_format is None and terminal):
        processors = [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            _escape_controls,
            structlog.dev.ConsoleRenderer(colors=terminal, pad_level=False, sort_keys=False),
        ]
    else:
        processors = [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]
    return _logging(processors, level)


@contextmanager
def _logging(processors: list[Processor], level: str) -> Iterator[None]:
    sink, least = Sink(), logging.getLevelNamesMapping()[level.upper()]
    # Libraries stay at their warnings, since below those they may quote what they are sent.
    logging.getLogger("stepring").setLevel(least)
    structlog.configure(
        processors=[structlog.processors.add_log_level, sink.note_loss, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(least),
        logger_factory=lambda *_: sink,
    )
    logging.root.addHandler(records := _LibraryRecords())
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.root.removeHandler(records)
        sink.close()
