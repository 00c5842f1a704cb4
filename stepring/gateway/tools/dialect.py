"""What a model's chat template knows of tools, and the making up for what it does not.

No file of a model says so, and the template is therefore tried on a chat with a call.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import pydantic_core
import regex

from stepring import StepringError, TextCodec
from stepring.gateway.tools.forms import FORMS, HERMES, Form

# As OpenAI has them, but with no null, and with each message's content as one text.
Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

INSTRUCTIONS = """\
You can call these tools. Each line describes one, with a JSON schema of its arguments:
{tools}

To call a tool, write:
{example}
You will then be given its result. If no tool is needed, answer as usual."""
RESULT = "<tool_response>\n{}\n</tool_response>"


@dataclass(frozen=True)
class Dialect:
    form: Form = HERMES
    is_native: bool = False  # or else the model has only the instructions to go by
    shows_tools: bool = False
    shows_calls: bool = False
    shows_system: bool = True
    takes_objects: bool = True  # as a call's arguments, and not their JSON
    needs_null_content: bool = False  # in a message with calls
    takes_parallel_calls: bool = False  # a model that has not learnt to would never stop calling

    def render(
        self,
        codec: TextCodec,
        messages: Sequence[Message],
        tools: Tools,
        variables: Mapping[str, Any],
    ) -> str:
        chat = list(map(self._fitted, messages))
        if not self.is_native:
            chat = _results_as_users(chat)
        if tools and self.is_native:  # also if they are not shown, since they pick the template
            variables = {**variables, "tools": tools}
        if tools and not self.shows_tools:
            chat = self._instructed(chat, tools)
        return codec.render_chat(chat if self.takes_parallel_calls else _in_turn(chat), variables)

    def _fitted(self, message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": self._id(message["tool_call_id"])}
        if not (calls := message.get("tool_calls")):
            return message
        if self.shows_calls:
            content = None if self.needs_null_content else message["content"]
            return message | {"content": content, "tool_calls": list(map(self._call, calls))}
        functions = (call["function"] for call in calls)
        written = self.form.write((each["name"], each["arguments"]) for each in functions)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": f"{message['content']}\n{written}".lstrip()}

    def _call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.takes_objects:
            with suppress(ValueError):  # a model's own malformed call must not end its chat
                function["arguments"] = pydantic_core.from_json(function["arguments"])
        return {**call, "id": self._id(call["id"]), "function": function}

    def _id(self, id_: str) -> str:
        if not self.form.has_short_ids or (len(id_) == 9 and id_.isalnum()):
            return id_
        return hashlib.sha256(id_.encode()).hexdigest()[:9]

    def _instructed(self, chat: list[Message], tools: Tools) -> list[Message]:
        text = INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.form.write([("...", "{...}")]),  # a small model would copy any word
        )
        first, *rest = chat
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self.shows_system:
            return [{"role": "system", "content": text}, *chat]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


_known = WeakKeyDictionary[TextCodec, dict[tuple[str, bool], Dialect]]()


def dialect_of(codec: TextCodec, template: str, has_tools: bool) -> Dialect:
    """`template` is the name of one of the model's, or empty."""
    known = _known.setdefault(codec, {})
    if (template, has_tools) not in known:
        known[template, has_tools] = _Trial(codec, template, has_tools).dialect()
    return known[template, has_tools]


class _Trial:
    """Each `probe` word shows whether one part of the chat has reached the text."""

    def __init__(self, codec: TextCodec, template: str, has_tools: bool) -> None:
        self._codec = codec
        self._variables = {"chat_template": template} if template else {}
        argument = {"key": {"type": "string", "description": "A key."}}
        schema = {"type": "object", "properties": argument, "required": ["key"]}
        function = {"name": "look_up", "description": "probe_tool", "parameters": schema}
        self._tools = [{"type": "function", "function": function}] if has_tools else []
        self._question = {"role": "user", "content": "Why?"}

    def dialect(self) -> Dialect:
        self._codec.render_chat([self._question], self._variables)  # fails for a wrong name
        plain = Dialect(shows_system=self._shows_system())
        native = replace(
            plain, is_native=True, shows_tools=True, shows_calls=True, takes_parallel_calls=True
        )
        for takes_objects, needs_null in product((True, False), (False, True)):
            tried = replace(native, takes_objects=takes_objects, needs_null_content=needs_null)
            text = self._text(tried, calls=1)
            if regex.search("(?<!')probe_value", text):  # and not as Python prints a dict
                break
        else:
            tried, text = replace(native, shows_calls=False), self._text(native, calls=0)
        if not (form := next((each for each in FORMS if regex.search(each.sign, text)), None)):
            return plain
        return replace(
            tried,
            form=form,
            shows_tools="probe_tool" in text,
            takes_parallel_calls="probe_value1" in self._text(tried, calls=2),
        )

    def _shows_system(self) -> bool:
        chat = [{"role": "system", "content": "probe_system"}, self._question]
        with suppress(StepringError):
            return "probe_system" in self._codec.render_chat(chat, self._variables)
        return False

    def _text(self, dialect: Dialect, calls: int) -> str:
        """Empty if the template refuses the chat."""
        ids = [f"probeid0{number}" for number in range(calls)]
        made = [
            {
                "id": id_,
                "type": "function",
                "function": {"name": "look_up", "arguments": f'{{"key": "probe_value{number}"}}'},
            }
            for number, id_ in enumerate(ids)
        ]
        chat: list[Message] = [self._question]
        chat += [{"role": "assistant", "content": "", "tool_calls": made}] if calls else []
        chat += [{"role": "tool", "content": "Because.", "tool_call_id": id_} for id_ in ids]
        with suppress(StepringError):
            return dialect.render(self._codec, chat, self._tools, self._variables)
        return ""


def _results_as_users(chat: Sequence[Message]) -> list[Message]:
    """With what a user says next in the same message, since some templates insist on turns."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in chat:
        is_result = message["role"] == "tool"
        text = RESULT.format(message["content"]) if is_result else message["content"]
        if follows_result and (is_result or message["role"] == "user"):
            turns[-1][1].append(text)
        else:
            turns.append(({"role": "user"} if is_result else message, [text]))
        follows_result = is_result
    return [message | {"content": "\n".join(texts)} for message, texts in turns]


def _in_turn(chat: Sequence[Message]) -> list[Message]:
    """One call in each message, and each result right after its call."""
    ordered: list[Message] = []
    unshown: dict[str, Message] = {}
    for message in chat:
        if message["role"] != "tool":
            ordered += unshown.values()
            unshown.clear()
        if len(calls := message.get("tool_calls", ())) > 1:
            unshown = {call["id"]: message | {"tool_calls": [call]} for call in calls}
            continue
        if call := unshown.pop(message.get("tool_call_id", ""), None):
            ordered.append(call)
        ordered.append(message)
    return [*ordered, *unshown.values()]
