"""Turns a structural tag into Lark. vLLM takes a list of structures, or xgrammar's tree of formats.

llguidance's lexer takes the longest match, so free text must be told what ends it. A special token
ends it anyway, since none is text.
"""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from stepring.v1.worker_pb2 import Spec
from workers.grammars import lark

Format = dict[str, Any]
_ANYTHING = "/(?s:.*)/"
_FREE = ("any_text", "triggered_tags")
_REPEATS = {"optional": "?", "star": "*", "plus": "+"}
_UNSUPPORTED_OPTIONS = ("any_order", "max_tokens", "max_chars")


class TagTranslator:
    def __init__(self, spec: Spec, is_compact: bool) -> None:
        self._is_compact = is_compact
        self._rules: dict[tuple[str, str], str] = {}  # names, by attribute and body
        tokens, special = spec.vocabulary.tokens, spec.vocabulary.special_ids
        self._ids = {tokens[id_].decode(errors="replace"): id_ for id_ in special if tokens[id_]}
        self._free_ids = set(special).difference(spec.eos_token_ids)
        spellings = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def translate(self, tag: Format) -> str:
        try:
            start = self._format(tag["format"] if "format" in tag else _from_structures(tag))
        except KeyError as key:
            raise ValueError(f"the key {key} is missing") from None
        rules = (f"{name}{attribute}: {body}" for (attribute, body), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def _format(self, format_: Format, ends: Sequence[str] = ()) -> str:
        """It, and then one of `ends` if there are any."""
        kind = format_["type"]
        if option := next(filter(format_.get, _UNSUPPORTED_OPTIONS), None):
            raise ValueError(f"{option} is not supported in the format {kind}")
        if kind == "any_text":
            return self._free_text(format_.get("excludes", []), ends)
        if kind == "triggered_tags":
            return self._triggered(format_, ends)
        if kind == "sequence":
            return self._sequence(format_["elements"], ends)
        if kind == "or":
            return _either(self._format(each, ends) for each in format_["elements"])
        return f"{self._bounded(format_)} {_either(map(self._literal, ends or ['']))}"

    def _bounded(self, format_: Format) -> str:
        match kind := format_["type"]:
            case "const_string":
                return self._literal(format_["value"])
            case "token":
                return self._literal(self._spelling(format_))
            case "regex":
                return lark.regex(format_["pattern"])
            case "json_schema" if format_.get("style", "json") == "json":
                return self._rule(lark.json_schema(format_["json_schema"], self._is_compact))
            case "tag":
                return self._tag(format_)
            case "tags_with_separator":
                tag = self._rule(_either(map(self._tag, format_["tags"])))
                more = f"({self._literal(format_['separator'])} {tag})*"
                tags = tag if format_.get("stop_after_first") else f"{tag} {more}"
                return tags if format_.get("at_least_one") else f"({tags})?"
            case "optional" | "star" | "plus":
                return f"({self._format(format_['content'])}){_REPEATS[kind]}"
            case "repeat":
                least, most = int(format_["min"]), int(format_["max"])
                return f"({self._format(format_['content'])}){{{least},{'' if most < 0 else most}}}"
        raise ValueError(f"the format {format_.get('style', kind)} is not supported")

    def _sequence(self, elements: list[Format], ends: Sequence[str]) -> str:
        parts, rest = [], list(elements)
        while len(rest) > 1:
            if (element := rest.pop(0))["type"] not in _FREE:
                parts.append(self._format(element))
            elif rest[0]["type"] == "const_string":
                parts.append(self._format(element, [rest.pop(0)["value"]]))
            else:
                raise ValueError(f"only a const_string may follow {element['type']} in a sequence")
        last = rest[0] if rest else {"type": "const_string", "value": ""}
        return self._rule(" ".join([*parts, self._format(last, ends)]))

    def _tag(self, tag: Format, skip: int = 0) -> str:
        """Without the first `skip` characters."""
        ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
        content = self._format(tag["content"], [self._spelling(end) for end in ends])
        return self._rule(f"{self._literal(self._spelling(tag['begin'])[skip:])} {content}")

    def _triggered(self, format_: Format, ends: Sequence[str]) -> str:
        triggers, tags = format_["triggers"], format_["tags"]
        for tag in tags:
            if not self._spelling(tag["begin"]).startswith(tuple(filter(None, triggers))):
                raise ValueError(f"the tag {tag['begin']!r} begins with none of the triggers")
        avoided = [*format_.get("excludes", []), *triggers]
        calls = [
            f"{self._free_text([*avoided, *ends], [trigger])} {self._tag(tag, len(trigger))}"
            for trigger in filter(None, triggers)
            for tag in tags
            if self._spelling(tag["begin"]).startswith(trigger)
        ]
        call, end = self._rule(_either(calls)), _either(map(self._literal, ends or [""]))
        first = _either(map(self._tag, tags)) if format_.get("at_least_one") else ""
        if format_.get("stop_after_first"):
            return (
                f"{first} {end}" if first else f"({call} {end} | {self._free_text(avoided, ends)})"
            )
        return f"{first} {call}* {self._free_text(avoided, ends)}"

    def _free_text(self, excluded: Sequence[str], ends: Sequence[str]) -> str:
        """Text and special tokens in which nothing is spelt that is excluded, and then an end."""
        avoided = [each for each in dict.fromkeys([*excluded, *ends]) if each]
        text = _ANYTHING
        if avoided:
            text += f" & ~({_ANYTHING} {_either(map(lark.text, avoided))} {_ANYTHING})"
        text = self._rule(text, "TEXT")
        options = []
        for end in ends or [""]:
            head, *rest = self._special.split(end)
            options.append(text + "?")
            if head:
                last = self._rule(f"{text} {lark.text(head)}", "TEXT")
                options[-1] = self._rule(last, attribute="" if rest else "[lazy]")
            options[-1] += f" {self._literal(''.join(rest))}"
        return self._rule(f"{self._other_tokens(avoided, text)} {_either(options)}")

    def _other_tokens(self, avoided: list[str], text: str) -> str:
        """Special tokens that start nothing avoided, each with the text before it."""
        sequels: dict[int, list[str]] = {}
        for pieces in map(self._special.split, avoided):
            if len(pieces) > 1:
                sequels.setdefault(self._ids[pieces[1]], []).append(pieces[2])
        options = [_token_ranges(free)] if (free := self._free_ids - sequels.keys()) else []
        for id_, starts in sequels.items():
            if all(starts):  # so it may come with other text behind it
                prefix = _either(map(lark.text, starts))
                other = self._rule(f"{text} & /(?s:.+)/ & ~({prefix} {_ANYTHING})", "TEXT")
                options.append(f"<[{id_}]> {other}")
        return f"({text}? {_either(options)})*" if options else ""

    def _literal(self, literal: str) -> str:
        pieces = [piece for piece in self._special.split(literal) if piece]
        parts = (f"<[{self._ids[p]}]>" if p in self._ids else lark.text(p) for p in pieces)
        return " ".join(parts) or '""'

    def _spelling(self, text_or_token: str | Format) -> str:
        if isinstance(text_or_token, str):
            return text_or_token
        for spelling, id_ in self._ids.items():
            if text_or_token["token"] in (spelling, id_):
                return spelling
        raise ValueError(f"{text_or_token['token']!r} is no special token of this model")

    def _rule(self, body: str, prefix: str = "rule", attribute: str = "") -> str:
        """Gives its name. A prefix in capitals makes a terminal."""
        return self._rules.setdefault((attribute, body), f"{prefix}_{len(self._rules)}")


def _from_structures(tag: Format) -> Format:
    def convert(structure: Format) -> Format:
        schema = structure["schema"]
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return structure | {"content": {"type": "json_schema", "json_schema": schema}}

    tags = list(map(convert, tag["structures"]))
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}


def _either(options: Iterable[str]) -> str:
    if not (joined := " | ".join(options)):
        raise ValueError("a list of alternatives is empty")
    return f"({joined})"


def _token_ranges(ids: set[int]) -> str:
    runs = groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
    spans = ([id_ for _, id_ in run] for _, run in runs)
    return f"<[{','.join(f'{span[0]}-{span[-1]}' for span in spans)}]>"
