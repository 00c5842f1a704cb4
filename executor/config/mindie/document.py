"""A JSON file that remembers which of its keys were read, and names them in its errors."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter

from executor.config.settings import Count, Index, not_boolean, split_commas
from executor.config.sources import Entry, File, Source, Sources, convert
from executor.errors import ConfigError

T = TypeVar("T")

COUNT: TypeAdapter[int] = TypeAdapter(Count)
INDEX: TypeAdapter[int] = TypeAdapter(Index)
INDICES: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[Index], BeforeValidator(split_commas)])
NUMBER: TypeAdapter[float] = TypeAdapter(Annotated[float, BeforeValidator(not_boolean)])
PORT: TypeAdapter[int] = TypeAdapter(Annotated[Count, Field(le=65535)])
SWITCH = TypeAdapter(bool)
TEXT = TypeAdapter(str, config=ConfigDict(coerce_numbers_to_str=True))
TEXTS: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[str], BeforeValidator(split_commas)],
    config=ConfigDict(str_strip_whitespace=True),
)

# What the parser stumbled on, for the slips that people make when they edit JSON by hand.
SLIPS = (
    (r"//|/\*|#", "JSON has no comments"),
    (r",?\s*[\]}]", "JSON allows no comma after the last item"),
    ("['\u2018\u2019\u201c\u201d]", 'JSON takes only straight double quotes (")'),
    (r"[^\x00-\x7f]", "there is a character that only looks like a space, a comma or a colon"),
    (r"```", "a Markdown fence was copied with it"),
    (r"True|False|None", "JSON spells these true, false and null"),
    (r"\Z", "the file ends too early"),
)


class _Object(dict[str, Any]):
    """Keeps the keys that occur with more than one value, where json would keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        pairs = [(name.strip(), value) for name, value in pairs]
        super().__init__(pairs)
        self.repeated = {
            name for name, value in pairs if value is not self[name] and value != self[name]
        }


@dataclass(frozen=True)
class Section:
    """One object of the file."""

    file: File
    content: _Object
    prefix: str = ""

    def has(self, name: str) -> bool:
        """MindIE writes an empty string for what is unset."""
        value = self.content.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def origin(self, name: str) -> str:
        # Only in a rank table does a name occur in more than one place.
        prefix = self.prefix if self.prefix.startswith("server_list") else ""
        return f"{prefix}{name} in {self.file.path}"

    def raw(self, name: str) -> Any:
        self.file.read.add(self.key(name))
        if name in self.content.repeated:
            raise ConfigError(f"{self.origin(name)} occurs twice with different values; keep one")
        value = self.content[name] if self.has(name) else None
        return value.strip() if isinstance(value, str) else value

    def get(self, name: str, kind: TypeAdapter[T]) -> T | None:
        value = self.raw(name)
        return None if value is None else convert(kind, value, self.origin(name))

    def require(self, name: str, kind: TypeAdapter[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise self.missing(name)
        return value

    def missing(self, name: str) -> ConfigError:
        return ConfigError(f"{self.file.path} needs a value for {self.prefix}{name}")

    def section(self, name: str) -> "Section":
        """An empty one if it is absent."""
        value = self.raw(name)
        if not isinstance(value, _Object | None):
            raise ConfigError(f"{self.origin(name)} must be an object, in braces")
        return Section(self.file, value or _Object([]), f"{self.prefix}{name}.")

    def embedded(self, name: str) -> "Section":
        """Like `section`, but a flat map holds the object as JSON text."""
        if isinstance(text := self.raw(name), str):
            try:
                text = json.loads(text, object_pairs_hook=_Object)
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{self.origin(name)} is not valid JSON: {error}") from None
            return Section(self.file, _Object([(name, text)]), self.prefix).section(name)
        return self.section(name)

    def sections(self, name: str) -> list["Section"]:
        """At least one."""
        if not (items := self.raw(name)):
            raise self.missing(name)
        if not (isinstance(items, list) and all(isinstance(each, _Object) for each in items)):
            raise ConfigError(f"{self.origin(name)} must be a list of objects, as in [{{...}}]")
        return [Section(self.file, x, f"{self.prefix}{name}[{at}].") for at, x in enumerate(items)]

    def entry(self, name: str, key: str, value: object) -> Entry:
        """Our setting `key`, as told by this section's `name`."""
        place = (self.file, self.key(name))
        return Entry(key, value, self.origin(name), Source.FILE, place, translated=True)

    def override(self, name: str, by: str) -> None:
        if name in self.content:
            self.file.overridden[self.key(name)] = by

    def key(self, name: str) -> str:
        return re.sub(r"\[\d+]", "[]", self.prefix) + name


def parse(sources: Sources, path: Path, data: bytes, kind: str) -> Section:
    try:
        content = json.loads(data, object_pairs_hook=_Object)
        leaves = list(_leaves(content, "")) if isinstance(content, _Object) else []
    except json.JSONDecodeError as error:
        slips = (why for slip, why in SLIPS if re.match(slip, error.doc[error.pos :]))
        raise ConfigError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{next(slips, error.msg)}"
        ) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, _Object):
        raise ConfigError(f"{path} must hold one JSON object, in braces")
    sources.files.append(File(path, kind, list(dict.fromkeys(key for key, _ in leaves))))
    sources.notes += dict.fromkeys(f"{path} has {key} twice" for key, twice in leaves if twice)
    return Section(sources.files[-1], content)


def _leaves(content: _Object, prefix: str) -> Iterator[tuple[str, bool]]:
    """The path of each key that holds a plain value, and whether it is repeated."""
    for name, value in content.items():
        if value and isinstance(value, _Object):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value and isinstance(value, list) and all(isinstance(x, _Object) for x in value):
            for item in value:
                yield from _leaves(item, f"{prefix}{name}[].")
        else:
            yield prefix + name, name in content.repeated
