"""The flags of `serve` and `check`, made from the settings."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

from executor.config.load import approve, read_settings, suggestion
from executor.config.settings import Settings
from executor.config.sources import Sources, flag_of
from executor.errors import ConfigError
from executor.logs import log, logging_to_stderr


def parse_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """A wrong flag is a ConfigError like any other, so that systemd does not try it again."""
    parser.epilog = "Each flag is also a key in the TOML file and a STEPRING_* variable."
    parser.exit_on_error = False
    parser.add_argument(
        "--config", metavar="FILE", help="stepring's TOML, or MindIE's config.json or flat map"
    )
    for key, field in Settings.model_fields.items():
        has_default = not field.is_required() and field.default not in (None, {})
        how: dict[str, Any] = {}
        if field.annotation in (bool, bool | None):
            how = {"action": argparse.BooleanOptionalAction}
        elif key == "lora_modules":
            how = {"action": "extend", "nargs": "+", "metavar": "NAME=FOLDER"}
        parser.add_argument(
            flag_of(key),
            **how,
            default=argparse.SUPPRESS,
            help=f"{field.description}" + (f" (default {field.default})" if has_default else ""),
        )
    try:
        flags, unknown = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from None
    if unknown:
        word = unknown[0].partition("=")[0]
        known = [flag_of(key) for key in ("config", *Settings.model_fields)]
        hint = suggestion(word, known) if word.startswith("-") else "a model is given with --model"
        raise ConfigError(f"{word} is not a flag; {hint}")
    return flags


def sources_from(flags: argparse.Namespace, needs_model: bool = True) -> tuple[Settings, Sources]:
    given = {key: value for key, value in vars(flags).items() if key in Settings.model_fields}
    return read_settings(given, os.environ, flags.config, needs_model)


def settings_from(flags: argparse.Namespace) -> Settings:
    """For `serve`. Logs what a person might not expect, such as a rank table in use."""
    settings, sources = sources_from(flags)
    approve(settings, sources)
    if sources.notes:
        with logging_to_stderr(settings.log_format, settings.log_level):
            for note in sources.notes:
                log.warning(note)
    return settings
