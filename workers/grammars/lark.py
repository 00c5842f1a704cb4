"""Pieces of a grammar in llguidance's dialect of Lark."""

import json
from typing import Any

from llguidance import regex_to_lark


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'


def json_schema(schema: Any, is_compact: bool) -> str:
    """A model that may go on with whitespace for ever sometimes does, so it gets one space."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object, or true")
    space = "" if is_compact else " ?"
    # These replace the schema's own, which could have keywords ignored.
    options = {
        "whitespace_flexible": False,
        "item_separator": f",{space}",
        "key_separator": f":{space}",
    }
    return f"%json {json.dumps(schema | {'x-guidance': options}, allow_nan=False)}"
