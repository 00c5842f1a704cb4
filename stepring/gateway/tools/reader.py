"""Tells an answer's calls from its text, as they come. What is no call stays text."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import pydantic_core
import regex

from stepring.gateway.tools.cursor import Cursor, Reading
from stepring.gateway.tools.forms import AT_AN_OBJECT, NAME, Form

# The JSON types that each parameter of a tool may have.
Signature = Mapping[str, frozenset[str]]

NAME_FIRST = regex.compile(
    rf'\{{\s*"name"\s*:\s*"{NAME}"\s*,\s*"(?:arguments|parameters)"\s*:{AT_AN_OBJECT}'
)
PARAMETER, PARAMETER_END = regex.compile(r"\s*<parameter=([^<>]+)>"), "</parameter>"
PYTHONS_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


@dataclass(slots=True)
class CallDelta:
    """A stretch of the call `index`. Only the first has its id and name."""

    index: int
    arguments: str = ""
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class CallRules:
    form: Form
    signatures: Mapping[str, Signature]  # by the tool's name
    is_parallel: bool = True


class CallReader:
    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self._head, self._filler = _patterns(rules.form)
        self._cursor = Cursor()
        self._reading = self._answer()
        self._begun_calls = self._whole_calls = 0
        self._space: list[str] = []  # held, since none is shown before a call
        self._text: list[str] = []
        self._calls: list[CallDelta] = []

    @property
    def has_called(self) -> bool:
        """And has not left a call unfinished."""
        return 0 < self._begun_calls == self._whole_calls

    @property
    def is_done(self) -> bool:
        """It has the one call that was allowed."""
        return self.has_called and not self._rules.is_parallel

    def take(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        self._cursor.text += text
        self._cursor.has_ended = is_last
        next(self._reading, None)
        shown, calls = "".join(self._text), self._calls
        self._text, self._calls = [], []
        return shown, calls

    def _answer(self) -> Reading[None]:
        cursor, form = self._cursor, self._rules.form
        if form.is_bare:
            yield from self._run_of_calls()
        while self._may_call() and (yield from cursor.until(form.markers[0], self._show)):
            if not (yield from self._run_of_calls()):
                self._show(cursor.take(len(form.markers[0])))
        if not self._begun_calls:
            self._text += self._space

    def _may_call(self) -> bool:
        return self._rules.is_parallel or not self._begun_calls

    def _run_of_calls(self) -> Reading[bool]:
        """False if it has taken nothing."""
        has_taken = False
        while self._may_call() and (head := (yield from self._cursor.match(self._head))):
            has_taken = True
            if not (yield from self._call(head)):
                break
            while (yield from self._cursor.match(self._filler)):
                pass
        return has_taken

    def _call(self, head: regex.Match) -> Reading[bool]:
        parts = head.groupdict()
        if not (name := parts.get("name")):
            return (yield from self._object(head[0]))
        self._begin(name)
        if parts.get("tags"):
            yield from self._tagged(self._rules.signatures.get(name, {}))
        else:
            yield from self._arguments()
        return True

    def _arguments(self) -> Reading[None]:
        is_whole = yield from self._cursor.json_object(self._add)
        self._whole_calls += is_whole

    def _object(self, head: str) -> Reading[bool]:
        """`{"name": ..., "arguments": ...}`. In any other order it is read whole."""
        taken, is_marked = [], not self._rules.form.is_bare
        start = yield from self._cursor.match(NAME_FIRST)
        if start and (is_marked or start["name"] in self._rules.signatures):
            self._begin(start["name"])
            yield from self._arguments()
            yield from self._cursor.json_object(len, depth=1)
            return True
        taken.append(start[0] if start else "")
        yield from self._cursor.json_object(taken.append, depth=1 if start else 0)
        with suppress(ValueError):
            call = pydantic_core.from_json("".join(taken), allow_inf_nan=False)
            name = call.get("name")
            arguments = call.get("arguments", call.get("parameters", {} if is_marked else None))
            is_named = isinstance(name, str) and (is_marked or name in self._rules.signatures)
            if is_named and name and isinstance(arguments, dict | str):
                self._begin(name)
                self._add(arguments if isinstance(arguments, str) else _as_json(arguments))
                self._whole_calls += 1
                return True
        self._show(head + "".join(taken))
        return False

    def _tagged(self, signature: Signature) -> Reading[None]:
        self._add("{")
        separator = ""
        while key := (yield from self._cursor.match(PARAMETER)):
            pieces: list[str] = []
            is_whole = yield from self._cursor.until(PARAMETER_END, pieces.append)
            if not is_whole:
                return
            self._cursor.take(len(PARAMETER_END))
            text = "".join(pieces).removeprefix("\n").removesuffix("\n")
            value = _typed(text, signature.get(key[1], frozenset()))
            self._add(f"{separator}{_as_json(key[1])}: {_as_json(value)}")
            separator = ", "
        # An answer that was cut off must not look like a call with fewer arguments.
        if (yield from self._cursor.match(self._filler)):
            self._add("}")
            self._whole_calls += 1

    def _begin(self, name: str) -> None:
        self._space.clear()
        self._calls.append(CallDelta(self._begun_calls, "", f"call_{secrets.token_hex(12)}", name))
        self._begun_calls += 1

    def _add(self, arguments: str) -> None:
        if self._calls:
            self._calls[-1].arguments += arguments
        elif arguments:
            self._calls.append(CallDelta(self._begun_calls - 1, arguments))

    def _show(self, text: str) -> None:
        if solid := text.rstrip():
            self._text += [*self._space, solid]
            self._space.clear()
        self._space.append(text[len(solid) :])


@cache
def _patterns(form: Form) -> tuple[regex.Pattern, regex.Pattern]:
    return regex.compile(rf"[\s,;]*+(?:{form.head})"), regex.compile(rf"\s*(?:{form.filler})")


def _typed(text: str, types: frozenset[str]) -> object:
    """Tags leave a string unquoted, so only the schema tells "1" from 1."""
    spelled = PYTHONS_SPELLINGS.get(text, text)
    if "string" not in types or (spelled == "null" and "null" in types):
        with suppress(ValueError):
            return pydantic_core.from_json(spelled, allow_inf_nan=False)
    return text


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
