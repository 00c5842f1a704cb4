"""The ways to write `lora_modules`: a table, a JSON object, or NAME=FOLDER pairs."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

MAX_NAME = 200
NAME_RULE = f"give 1 to {MAX_NAME} printable characters, with no space at an end"
FORMS = "write NAME=FOLDER for each adapter, or a table of names and folders"


def is_valid_name(name: str) -> bool:
    return 0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip()


def parse(value: object) -> dict[str, str]:
    """Gives the absolute folder of each name."""
    return by_name(_pairs(value))


def by_name(pairs: Iterable[tuple[str, object]]) -> dict[str, str]:
    folders: dict[str, str] = {}
    for name, given in pairs:
        if not is_valid_name(name := name.strip()):
            raise ValueError(f"{name!r:.220} is no name for an adapter: {NAME_RULE}")
        if isinstance(given, dict):
            raise ValueError(f"{name!r} is a table, not a folder; put a name with a dot in quotes")
        if not (isinstance(given, str) and given.strip()) or "\0" in given:
            raise ValueError(f"the adapter {name!r} needs a folder")
        try:
            folder = str(Path(given.strip()).expanduser().absolute())
            folder.encode()
        except (RuntimeError, UnicodeError) as error:
            raise ValueError(f"the folder of the adapter {name!r}: {error}") from None
        if folders.setdefault(name, folder) != folder:
            raise ValueError(f"the adapter {name!r} has two folders; keep one, or rename one")
    return folders


def _pairs(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        for each in value:
            yield from _pairs(each)
    elif not isinstance(value, str):
        raise ValueError(FORMS)
    elif value.lstrip().startswith("{"):
        yield from json.loads(value, object_pairs_hook=list)
    else:
        for pair in filter(str.strip, value.split(",")):
            name, equals, folder = pair.partition("=")
            if not equals:
                raise ValueError(FORMS)
            yield name, folder
