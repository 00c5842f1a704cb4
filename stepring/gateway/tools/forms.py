"""The ways in which models write calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import regex

# What a tool's name cannot have, since it would end the name in one of the forms.
NAME_CHARACTER = r'[^\x00-\x20\x7f"`\\<>\[\]{}]'
NAME = rf"(?P<name>{NAME_CHARACTER}+)"
AT_AN_OBJECT = r"\s*+(?=\{)"


@dataclass(frozen=True, kw_only=True)
class Form:
    sign: str  # a pattern that only this form's chats have
    markers: tuple[str, ...]  # which may be tokens of their own; the first starts the calls

    # To write it.
    opening: str = ""
    before_name: str
    before_arguments: str
    after_arguments: str = ""
    separator: str = ""
    closing: str = ""

    # To read it, as patterns that allow for what models do write.
    head: str  # up to a call's arguments if it has the name, or else up to the call's JSON object
    filler: str = "(?!)"  # any one piece of what closes a call

    is_bare: bool = False  # an answer may be a call with no marker
    has_short_ids: bool = False  # its templates insist on nine letters or digits

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """From each call's name and its arguments as JSON."""
        written = (
            self.before_name + name + self.before_arguments + arguments + self.after_arguments
            for name, arguments in calls
        )
        return self.opening + self.separator.join(written) + self.closing


def _any(*texts: str) -> str:
    return "|".join(map(regex.escape, texts))


def _listed_after(marker: str) -> Form:
    return Form(
        sign=_any(marker),
        markers=(marker,),
        opening=f"{marker}[",
        before_name='{"name": "',
        before_arguments='", "arguments": ',
        after_arguments="}",
        separator=", ",
        closing="]",
        head=rf"(?:{_any(marker)}\s*\[?)?{AT_AN_OBJECT}",
        filler=r"\]",
    )


# Qwen3-Coder and later put tags between the same markers, and can be made to write JSON there.
HERMES = Form(
    sign=r'<tool_call>\s*(?:\{"|<function=)',
    markers=("<tool_call>", "</tool_call>"),
    before_name='<tool_call>\n{"name": "',
    before_arguments='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n",
    head=rf"<tool_call>(?:{AT_AN_OBJECT}|\s*(?P<tags><function=){NAME}>)",
    filler=_any("</function>", "</tool_call>"),
)

LLAMA3 = Form(
    sign=r'<\|end_header_id\|>\s*(?:<\|python_tag\|>)?\{"name": "\w+", "parameters"',
    markers=("<|python_tag|>",),
    before_name='{"name": "',
    before_arguments='", "parameters": ',
    after_arguments="}",
    separator="; ",
    head=rf"(?:<\|python_tag\|>)?{AT_AN_OBJECT}",
    is_bare=True,
)

MISTRAL_LIST = replace(_listed_after("[TOOL_CALLS]"), has_short_ids=True)

# From version 11 of its tokenizer on.
MISTRAL = Form(
    sign=r"\[TOOL_CALLS\]\w",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    before_name="[TOOL_CALLS]",
    before_arguments="[ARGS]",
    head=rf"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?{AT_AN_OBJECT}",
    has_short_ids=True,
)

_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = _DEEPSEEK_MARKERS = tuple(
    f"<\N{FULLWIDTH VERTICAL LINE}tool {words}\N{FULLWIDTH VERTICAL LINE}>".replace(" ", "▁")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)

DEEPSEEK_V31 = Form(
    sign=_CALLS,
    markers=_DEEPSEEK_MARKERS,
    opening=_CALLS,
    before_name=_CALL,
    before_arguments=_SEP,
    after_arguments=_CALL_END,
    closing=_CALLS_END,
    head=rf"(?:{_CALLS}\s*)?{_CALL}\s*{NAME}{_SEP}{AT_AN_OBJECT}",
    filler=_any("```", _CALL_END, _CALLS_END),
)

# And R1.
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    sign=f"{_CALL}function{_SEP}",
    before_name=f"{_CALL}function{_SEP}",
    before_arguments="\n```json\n",
    after_arguments=f"\n```{_CALL_END}",
    separator="\n",
    head=rf"(?:{_CALLS}\s*)?{_CALL}\s*function{_SEP}{NAME}\s*```(?:json)?{AT_AN_OBJECT}",
)

GRANITE3 = replace(_listed_after("<|tool_call|>"), sign=r"<\|tool_call\|> followed by a JSON list")

# The first whose sign a chat has is its form.
FORMS = HERMES, LLAMA3, MISTRAL, MISTRAL_LIST, DEEPSEEK_V3, DEEPSEEK_V31, GRANITE3
