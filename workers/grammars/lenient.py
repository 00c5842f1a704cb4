"""Completes llguidance's `lenient`, which skips unknown keywords but not values that it cannot use.

Common schemas have those: a Decimal's pattern looks ahead, and an int64's bounds are too wide.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

Schema = dict[str, Any]
_JSON_RULE = re.compile(r'^(\w+: %json )(\{.*"lenient": true.*\})$', re.MULTILINE)
_BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_DOUBTFUL = "pattern", "patternProperties", "multipleOf", *_BOUNDS
_WITH_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
_WITH_SCHEMAS = "items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"


def loosened(lark: str) -> str:
    """Of the rules that are one lenient schema on one line."""
    return _JSON_RULE.sub(_loosened_rule, lark)


def _loosened_rule(rule: re.Match[str]) -> str:
    try:
        schema = json.loads(rule[2])
    except ValueError:  # more follows the schema
        return rule[0]
    if schema.get("x-guidance", {}).get("lenient"):
        _loosen(schema)
    return rule[1] + json.dumps(schema)


def _loosen(schema: Schema) -> None:
    kept = {"type": schema["type"]} if "type" in schema else {}
    for keyword in filter(schema.__contains__, _DOUBTFUL):
        value, is_by_name = schema[keyword], keyword == "patternProperties"
        tried = kept | {keyword: dict.fromkeys(value, True) if is_by_name else value}
        if not LLMatcher.validate_grammar(f"start: %json {json.dumps(tried)}"):
            kept = tried
            continue
        del schema[keyword]
        if is_by_name:  # or it would now apply to those properties too
            schema.pop("additionalProperties", None)
    for inner in _inner_schemas(schema):
        if isinstance(inner, dict):
            _loosen(inner)


def _inner_schemas(schema: Schema) -> Iterator[object]:
    for keyword, value in schema.items():
        if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _WITH_SCHEMAS:
            yield from value if isinstance(value, list) else [value]
