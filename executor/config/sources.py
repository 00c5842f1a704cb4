"""Settings on their way: each source offers values, and the strongest offer for a key wins."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from executor.config.settings import Settings
from executor.config.topology import Layout
from executor.errors import ConfigError, fault_for

LAYOUT = tuple(each.name for each in fields(Layout))


class Source(IntEnum):
    DEFAULT = 0  # MindIE's, or worked out from other values
    FILE = 1
    RANK_TABLE = 2
    VARIABLE = 3
    FLAG = 4


@dataclass
class File:
    """What became of a file's keys."""

    path: Path
    kind: str
    keys: list[str]
    read: set[str] = field(default_factory=set)
    overridden: dict[str, str] = field(default_factory=dict)  # and by what

    @property
    def used(self) -> list[str]:
        return [key for key in self.keys if key in self.read and key not in self.overridden]

    @property
    def unused(self) -> list[str]:
        return [key for key in self.keys if key not in self.read or key in self.overridden]


@dataclass(frozen=True)
class Entry:
    key: str
    value: object
    origin: str  # the name as the user wrote it, and where
    source: Source
    place: tuple[File, str] | None = None
    translated: bool = False  # the user knows it by another name than ours


@dataclass
class Sources:
    entries: dict[str, Entry] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # The keys that a problem has left without a value to trust.
    spoiled: set[str] = field(default_factory=set)
    # Each node's, where a file names it.
    hosts: dict[int, str] = field(default_factory=dict)
    # Why this machine is none of the nodes. It stops `serve`, but not `check`.
    stranger: str | None = None
    # The etp that a file states, but that holds only if the model has experts.
    etp_if_experts: int | None = None

    def offer(self, entry: Entry) -> None:
        rival = self.entries.setdefault(entry.key, entry)
        if rival is not entry:
            winner, loser = (entry, rival) if entry.source >= rival.source else (rival, entry)
            self.entries[entry.key] = winner
            _mark_overridden(loser, winner.origin)

    def withdraw(self, key: str, by: str) -> None:
        _mark_overridden(self.entries.pop(key), by)

    def beats_files(self, key: str) -> bool:
        return key in self.entries and self.entries[key].source > Source.RANK_TABLE

    def value(self, key: str) -> Any:
        """As Settings would hold it. None if it is unset, or invalid, which spoils it."""
        if key not in self.entries:
            return None
        entry = self.entries[key]
        with self.collecting(key):
            return convert(_adapter(key), entry.value, entry.origin)
        return None

    @contextmanager
    def collecting(self, *at_stake: str) -> Iterator[None]:
        """Keeps a ConfigError for later, so that the user hears of all problems at once."""
        try:
            yield
        except ConfigError as error:
            self.problems += [each for each in error.problems if each not in self.problems]
            self.spoiled.update(at_stake)

    def explain(self, problem: str) -> str:
        """Adds the user's own names for the settings that a message calls by ours."""
        legend = [
            f"{key} is {entry.origin}"
            for key, entry in self.entries.items()
            if entry.translated
            and re.search(rf"{flag_of(key)}(?![\w-])|\b{key}(:| \[?\d)", problem)
        ]
        return f"{problem} ({'; '.join(legend)})" if legend else problem


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def convert(adapter: TypeAdapter[Any], value: object, origin: str) -> Any:
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{origin}: {message} (got {value!r})") from None


def read_bytes(path: Path, origin: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise fault_for(error)(f"cannot read {path}, named by {origin}: {error.strerror}") from None


def _mark_overridden(entry: Entry, by: str) -> None:
    if entry.place:
        file, key = entry.place
        file.overridden[key] = by


@cache
def _adapter(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(
        Settings.model_fields[key].rebuild_annotation(), config=Settings.model_config
    )
