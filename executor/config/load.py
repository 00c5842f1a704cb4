"""Builds the settings from their three sources: a flag beats a variable, which beats the files."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path

from executor.config.mindie.translate import open_json, translate
from executor.config.settings import VERBATIM, Settings
from executor.config.sources import Entry, File, Source, Sources, flag_of, read_bytes
from executor.config.topology import make_topology
from executor.errors import ConfigError
from stepring.discovery import SOCKET, is_a_units

PREFIX = "STEPRING_"
NOT_SETTINGS = ("STEPRING_API_KEY", "STEPRING_CONFIG", "STEPRING_TARGET")
# Kubernetes gives every pod such variables for each Service, and one may well be named stepring.
SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_\w+)")
SERVICE_URL = re.compile(r"(tcp|udp|sctp)://")
# No TOML starts so. The first bytes skipped are those of a byte-order mark and of UTF-16.
JSON_START = re.compile(rb"(?:[\xef\xbb\xbf\xfe\xff\0\s]|#.*)*+(?:[{/]|\[[\0\s]*\{)")


def load_settings(
    flags: Mapping[str, object], environ: Mapping[str, str], file: str | None = None
) -> Settings:
    """Raises a ConfigError with every problem, each under the name that the user gave."""
    return approve(*read_settings(flags, environ, file))


def read_settings(
    flags: Mapping[str, object],
    environ: Mapping[str, str],
    file: str | None = None,
    needs_model: bool = True,
) -> tuple[Settings, Sources]:
    """Goes as far as it can. `Sources` keeps the problems, and the keys that they spoiled."""
    sources = Sources()
    _offer_environ(sources, environ)
    for key, value in flags.items():
        _offer(sources, Entry(key, value, flag_of(key), Source.FLAG))
    name = file or environ.get("STEPRING_CONFIG")
    with sources.collecting(*Settings.model_fields):
        root = None
        if name:
            path = Path(name)
            data = read_bytes(path, "--config" if file else "STEPRING_CONFIG")
            if JSON_START.match(data):
                root = open_json(sources, path, data)
            else:
                _offer_toml(sources, path, data)
        translate(sources, root, environ)
    _choose_kv_size(sources)

    values = {key: value for key in sources.entries if (value := sources.value(key)) is not None}
    if needs_model and "model" not in values and "model" not in sources.spoiled:
        where = f"set model in {name}" if name else "a config file"
        sources.problems.append(f"no model is set: give --model or {PREFIX}MODEL, or {where}")
        sources.spoiled.add("model")
    settings = Settings.model_construct(**{"model": "", **values})
    sources.problems += map(sources.explain, settings.conflicts(unknown=sources.spoiled))
    return settings, sources


def approve(settings: Settings, sources: Sources) -> Settings:
    """What `serve` needs beyond `check`: to be one of the nodes."""
    if problems := [*sources.problems, *filter(None, [sources.stranger])]:
        raise ConfigError(*problems)
    if any(entry.translated for entry in sources.entries.values()):
        # Start-up would find these too, but no longer knows the user's names for the sizes.
        try:
            make_topology(settings.layout, None)
        except ConfigError as error:
            raise ConfigError(*map(sources.explain, error.problems)) from None
    return settings


def suggestion(word: str, names: Iterable[str]) -> str:
    return f"the nearest is {difflib.get_close_matches(word, list(names), n=1, cutoff=0)[0]}"


def _offer(sources: Sources, entry: Entry) -> None:
    if entry.key in Settings.model_fields:
        sources.offer(entry)
        return
    if entry.source is Source.VARIABLE:
        variables = [PREFIX + name.upper() for name in Settings.model_fields]
        hint = suggestion(entry.origin, [*variables, *NOT_SETTINGS])
    else:
        hint = suggestion(entry.key.lower(), Settings.model_fields)
    sources.problems.append(f"{entry.origin} is not a setting; {hint}")


def _trimmed(key: str, value: object) -> object:
    return value.strip() if isinstance(value, str) and key not in VERBATIM else value


def _offer_environ(sources: Sources, environ: Mapping[str, str]) -> None:
    # A port would be open to every local user.
    if is_a_units(socket := Path(environ.get("RUNTIME_DIRECTORY", ""), SOCKET)):
        sources.offer(Entry("listen", f"unix:{socket}", "the unit's socket", Source.DEFAULT))
    if table := environ.get("RANK_TABLE_FILE", "").strip():
        sources.offer(Entry("rank_table", table, "RANK_TABLE_FILE", Source.VARIABLE))
    for name, value in environ.items():
        key = name.removeprefix(PREFIX).lower()
        injected = SERVICE_LINK.fullmatch(name) or (
            name.endswith("_PORT") and SERVICE_URL.match(value)
        )
        if name.startswith(PREFIX) and value and name not in NOT_SETTINGS and not injected:
            _offer(sources, Entry(key, _trimmed(key, value), name, Source.VARIABLE))


def _offer_toml(sources: Sources, path: Path, data: bytes) -> None:
    try:
        text = data.decode("utf-8-sig")
        table = tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # Escaped, the line also shows a space or a quote that only looks like one.
        at = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(at[1]) - 1].rstrip("\r")[:100]) if at else ""
        raise ConfigError(f"{path} is not valid TOML: {error}{line}") from None
    file = File(path, "stepring's TOML", list(table))
    sources.files.append(file)
    spellings: dict[str, str] = {}
    for name, value in table.items():
        key = name.replace("-", "_")
        if spellings.setdefault(key, name) != name:
            raise ConfigError(f"{path} has both {spellings[key]} and {name}; keep one")
        if key in Settings.model_fields:
            file.read.add(name)
        value = _trimmed(key, value)
        _offer(sources, Entry(key, value, f"{name} in {path}", Source.FILE, (file, name)))


def _choose_kv_size(sources: Sources) -> None:
    """Two keys say one thing, so the stronger source wins. From the same source, they conflict."""
    if {"kv_blocks", "kv_gib"} <= sources.entries.keys():
        rivals = sources.entries["kv_blocks"], sources.entries["kv_gib"]
        weaker, stronger = sorted(rivals, key=lambda entry: entry.source)
        if weaker.source < stronger.source:
            sources.withdraw(weaker.key, by=stronger.origin)
