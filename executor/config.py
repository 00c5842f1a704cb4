"""Builds the settings from their three sources: a flag beats a variable, which beats the file."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from executor.errors import ConfigError
from executor.settings import Settings

PREFIX = "STEPRING_"
NOT_SETTINGS = ("STEPRING_CONFIG", "STEPRING_TARGET")
# Kubernetes gives every pod such variables for each Service, and one may well be named stepring.
SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT|PORT_\d+_\w+)")


@dataclass(frozen=True)
class Entry:
    key: str
    value: object
    origin: str  # the name as the user wrote it, and where


def load_settings(
    flags: Mapping[str, object], environ: Mapping[str, str], file: str | None = None
) -> Settings:
    """Raises a ConfigError with every problem, each under the name that the user gave."""
    file = file or environ.get("STEPRING_CONFIG")
    entries = [
        *(_from_file(Path(file)) if file else ()),
        *_from_environ(environ),
        *(Entry(key, value, flag_of(key)) for key, value in flags.items()),
    ]
    winners = {entry.key: entry for entry in entries}
    try:
        return Settings.model_validate({key: entry.value for key, entry in winners.items()})
    except ValidationError as error:
        problems = [line for each in error.errors() for line in _explain(each, winners)]
        raise ConfigError(*problems) from None


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def suggestion(word: str, names: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(word, list(names), n=1, cutoff=0)[0]}"


def _from_file(path: Path) -> Iterator[Entry]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    spellings: dict[str, str] = {}
    for name, value in table.items():
        key = name.replace("-", "_")
        if spellings.setdefault(key, name) != name:
            raise ConfigError(f"{path} has both {spellings[key]} and {name}; keep one")
        yield Entry(key, value, f"{name} in {path}")


def _from_environ(environ: Mapping[str, str]) -> Iterator[Entry]:
    in_a_pod = "KUBERNETES_SERVICE_HOST" in environ
    for name, value in environ.items():
        key = name.removeprefix(PREFIX).lower()
        injected = in_a_pod and SERVICE_LINK.fullmatch(name) and key not in Settings.model_fields
        if name.startswith(PREFIX) and value and name not in NOT_SETTINGS and not injected:
            yield Entry(key, value.strip(), name)


def _explain(error: ErrorDetails, entries: Mapping[str, Entry]) -> list[str]:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message.splitlines()
    key = str(error["loc"][0])
    if error["type"] == "missing":
        return [f"no {key} is set: give {flag_of(key)}, {PREFIX}{key.upper()} or a config file"]
    entry = entries[key]
    if error["type"] != "extra_forbidden":
        return [f"{entry.origin}: {message} (got {entry.value!r})"]
    if entry.origin.startswith(PREFIX):
        variables = [PREFIX + name.upper() for name in Settings.model_fields]
        hint = suggestion(entry.origin, [*variables, *NOT_SETTINGS])
    else:
        hint = suggestion(key.lower(), Settings.model_fields)
    return [f"{entry.origin} is not a setting; {hint}"]
