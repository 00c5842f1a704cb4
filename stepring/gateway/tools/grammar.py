"""The grammar of an answer with calls, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from stepring.gateway.tools.definitions import Function
from stepring.gateway.tools.forms import Form

# As templates show calls. A model that may choose its spaces can go on choosing them.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# OpenAI takes any schema for a tool that is not strict, so what cannot be enforced is left out.
LENIENT = {"lenient": True, "coerce_one_of": True}
# With any of these, `properties` may not be all that an object has.
OPEN_ENDED = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "additionalProperties"}
TERMINALS = r"""
BLANK: /\n{1,2}/
TEXT: /(?s:.*)/
NO_OBJECT: /\s*[^\s{](?s:.*)/
"""


class CallGrammar:
    """`marker_ids` has those of the form's markers that are tokens of their own."""

    def __init__(
        self,
        form: Form,
        marker_ids: Mapping[str, int],
        functions: Sequence[Function],
        is_parallel: bool,
    ) -> None:
        self._form = form
        self._marker_ids = marker_ids
        self._functions = functions
        self._is_parallel = is_parallel

    def only_calls(self) -> str:
        return self._grammar(f"start: BLANK? {self._marker()} calls")

    def calls_or_text(self) -> str:
        marker = self._form.markers[0]
        if self._form.is_bare:
            return self._grammar(f"start: NO_OBJECT | BLANK? {self._marker()} calls")
        if marker in self._marker_ids:
            return self._grammar(f"start: TEXT ({self._marker()} calls)?")
        return self._grammar(f"start: TEXT | lead calls\nlead[lazy]: TEXT {self._literal(marker)}")

    def calls_or_json(self, schema: Mapping[str, Any]) -> str:
        answer = f"answer: {_json(schema, SPACING)}"
        return self._grammar(f"start: BLANK? (answer | {self._marker()} calls)\n{answer}")

    def _marker(self) -> str:
        marker = self._literal(self._form.markers[0])
        return f"({marker})?" if self._form.is_bare else marker

    def _grammar(self, start: str) -> str:
        """`calls` is all that follows the first marker."""
        form, literal, marker = self._form, self._literal, self._form.markers[0]
        opening, before_name = (t.removeprefix(marker) for t in (form.opening, form.before_name))
        separator = form.separator + form.before_name.removesuffix(before_name)
        space = '" "? ' if opening == "[" else ""  # SentencePiece's, after a special token
        more = f"({literal(separator)} call)*" if self._is_parallel else ""
        heads = (
            f"{literal(before_name + function.name + form.before_arguments)} arguments{number}"
            for number, function in enumerate(self._functions)
        )
        rules = [
            start,
            f"calls: {space}{literal(opening)} call {more} {literal(form.closing)}",
            f"call: ({' | '.join(heads)}) {literal(form.after_arguments)}",
            *(f"arguments{n}: {_arguments(each)}" for n, each in enumerate(self._functions)),
        ]
        return "\n".join(rules) + TERMINALS

    def _literal(self, text: str) -> str:
        ids = self._marker_ids
        # The lexer never goes back, so a call that starts as a JSON answer may must be cut alike.
        cuts = r'(\L<markers>|"[^"]*")' if self._form.is_bare else r"(\L<markers>)"
        pieces = regex.split(cuts, text, markers=self._form.markers)
        return " ".join(
            f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )


def _arguments(function: Function) -> str:
    schema = {"type": "object", **function.parameters}
    if _lists_all_arguments(schema):
        schema["additionalProperties"] = False  # JSON schema allows any, and no function does
    return _json(schema, SPACING if function.strict else SPACING | LENIENT)


def _lists_all_arguments(schema: Mapping[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if OPEN_ENDED & schema.keys() or not isinstance(properties, dict):
        return False
    return isinstance(required, list) and all(str(name) in properties for name in required)


def _json(schema: Mapping[str, Any], options: Mapping[str, object]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': options}, ensure_ascii=False)}"
