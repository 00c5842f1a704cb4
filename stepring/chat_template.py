"""Renders a chat as transformers' `apply_chat_template` does, without its seconds of imports."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from stepring.v1 import executor_pb2 as pb

Messages = Sequence[Mapping[str, Any]]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Far past any context. A template can repeat one long variable for each of many messages.
MAX_CHARACTERS = 32 << 20
END_MARK = "CONTINUE_FINAL_MESSAGE_TAG "


def sandbox() -> jinja2.Environment:
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=_now)
    return jinja


def with_template(tokenizer: pb.Tokenizer, source: str) -> pb.Tokenizer:
    """With `source`, unless that is empty, in place of all of its templates."""
    if not source:
        return tokenizer
    changed = pb.Tokenizer()
    changed.CopyFrom(tokenizer)
    changed.chat_template = source
    changed.chat_templates.clear()
    return changed


class ChatTemplates:
    def __init__(self, tokenizer: pb.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled: dict[str, jinja2.Template] = {}
        self._needs_parts: set[str] = set()
        self._jinja = sandbox()

    def choose(self, variables: Mapping[str, Any]) -> str:
        """`chat_template` may name one. It cannot bring one, since a template is a program."""
        named = {"default": self._tokenizer.chat_template, **self._tokenizer.chat_templates}
        has_tools = variables.get("tools") is not None and "tool_use" in named
        name = variables.get("chat_template") or ("tool_use" if has_tools else "default")
        if not named.get(str(name)):
            names = ", ".join(sorted(key for key, source in named.items() if source))
            _refuse(f"it has only those named {names}" if names else "there is none")
        return named[str(name)]

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        source = self.choose(variables)
        if source not in self._compiled:
            template = self._jinja.from_string(source)
            if "image" in source and _takes_only_parts(template):
                self._needs_parts.add(source)
            self._compiled[source] = template
        context = {"tools": None, "documents": None, **self._tokenizer.special_tokens, **variables}
        context.pop("chat_template", None)
        continued = context.pop("continue_final_message", False)
        if self._tokenizer.aliases_reasoning:
            messages = [_with_reasoning_aliases(message) for message in messages]

        def render(chat: Messages) -> str:
            pieces, length = [], 0
            if source in self._needs_parts:
                chat = [_in_parts(message) for message in chat]
            for piece in self._compiled[source].generate(context, messages=chat):
                if (length := length + len(piece)) > MAX_CHARACTERS:
                    _refuse(f"it makes a text of over {MAX_CHARACTERS} characters")
                pieces.append(piece)
            return "".join(pieces)

        if not continued:
            return render(messages)
        if context["add_generation_prompt"]:
            _refuse("continue_final_message needs add_generation_prompt to be false")
        return _left_open(render, messages, continued if isinstance(continued, str) else "content")


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


def _takes_only_parts(template: jinja2.Template) -> bool:
    """Some templates for images loop over a text's characters, and silently write none."""

    def shows(message: Mapping[str, Any]) -> bool:
        with suppress(Exception):
            return END_MARK.strip() in template.render(messages=[message])
        return False

    message = {"role": "user", "content": END_MARK}
    return not shows(message) and shows(_in_parts(message))


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(text := message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def _with_reasoning_aliases(message: Mapping[str, Any]) -> Mapping[str, Any]:
    for field in REASONING_FIELDS:
        if (text := message.get(field)) is not None:
            return {"thinking": text, **message, "reasoning_content": text}
    return message


def _left_open(render: Callable[[Messages], str], messages: Messages, field: str) -> str:
    """Up to the end of the last message's text, without what the template closes it with."""
    last = dict(messages[-1])
    if not isinstance(text := last.get(field), str):
        _refuse(f"continue_final_message needs a text in the last message's {field}")
    for name in REASONING_FIELDS if field in REASONING_FIELDS else [field]:
        if last.get(name) == text:
            last[name] = text + END_MARK
    before, mark, after = render([*messages[:-1], last]).rpartition(END_MARK.strip())
    if not mark or text.strip() not in before:
        _refuse("it leaves out the last message, so that cannot be continued")
    # A template that trims the mark's space would have trimmed the text's too.
    return before if after.startswith(" ") else before.rstrip()


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
