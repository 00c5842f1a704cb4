"""Reads the file that --chat-template names."""

import json
from contextlib import suppress
from pathlib import Path

import jinja2.nodes

from executor.errors import ConfigError, fault_for
from stepring.chat_template import sandbox

MAX_CHARACTERS = 1 << 20


def read_template(path: str | None) -> str:
    """Empty without a path. Whether the file has a BOM or CRLF makes no difference to the text."""
    if path is None:
        return ""
    where = f"--chat-template {path[:200]}"
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            source = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise fault_for(error)(f"{where}: cannot read that file: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{where} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    if problem := _problem(source):
        raise ConfigError(f"{where} {problem}")
    return source


def _problem(source: str) -> str | None:
    """Nearly any text is valid Jinja, and a wrong file would become every request's prompt."""
    if len(source) > MAX_CHARACTERS:
        return f"has more than the limit of {MAX_CHARACTERS} characters"
    if "\0" in source:
        return "is not UTF-8 text; save it as UTF-8"
    with suppress(ValueError, RecursionError):
        json.loads(source)
        return "is JSON; save the template's own text in a file, without quotes or escapes"
    jinja = sandbox()
    try:
        tree = jinja.parse(source)
        names = {each.name for each in tree.find_all(jinja2.nodes.Name)}
        jinja.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        return f"is not valid Jinja: line {error.lineno}: {error.message}"
    except (RecursionError, SyntaxError):
        return "nests its blocks or expressions too deeply"
    return None if "messages" in names else "is no chat template: it never reads `messages`"
