"""A chat's messages and tools, and the text that the model is given for them."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from stepring import TextCodec
from stepring.gateway.body import check_counts
from stepring.gateway.fields import FIRST_ERROR, OpenAIBaseModel, refused
from stepring.gateway.images import ImagePart
from stepring.gateway.prompts import too_long
from stepring.gateway.tools.definitions import MAX_TOOLS, Tool, ToolChoice
from stepring.gateway.tools.dialect import Dialect, dialect_of

MAX_SPECIAL_TOKEN_CHARACTERS = 256


class TextPart(OpenAIBaseModel):
    type: Literal["text"]
    text: str


def _as_part(part: object) -> TextPart | ImagePart:
    """A union would put its members' names into an error's path."""
    kind = part.get("type") if isinstance(part, dict) else None
    return ImagePart.model_validate(part) if kind == "image_url" else TextPart.model_validate(part)


Part = Annotated[TextPart | ImagePart, PlainValidator(_as_part)]


class FunctionCall(OpenAIBaseModel):
    name: str
    arguments: str = ""


class ToolCall(OpenAIBaseModel):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments or "{}"}
        return {"id": self.id, "type": self.type, "function": function}


class Message(OpenAIBaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], FIRST_ERROR] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FIRST_ERROR] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise ValueError("tool_call_id and the role tool go together")
        return self

    @property
    def images(self) -> list[bytes]:
        return [part.image_url.file for part in self.content or () if isinstance(part, ImagePart)]

    def _content(self) -> str | list[dict[str, str]]:
        parts = self.content or ()
        if not self.images:
            return "\n".join(part.text for part in parts if isinstance(part, TextPart))
        return [
            {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}
            for part in parts
        ]

    def for_template(self) -> dict[str, Any]:
        """Templates ask whether a key is there, so none is without a value."""
        message: dict[str, Any] = {
            "role": "system" if self.role == "developer" else self.role,
            "content": self._content(),
        }
        if self.name:
            message["name"] = self.name
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if reasoning := self.reasoning or self.reasoning_content:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message


class Conversation(OpenAIBaseModel):
    messages: Annotated[list[Message], Field(min_length=1), FIRST_ERROR]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS), FIRST_ERROR] = []
    tool_choice: ToolChoice = "auto"
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None

    # Not OpenAI's.
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _may_fit(cls, messages: object, info: ValidationInfo) -> object:
        if isinstance(messages, list) and info.context and len(messages) > info.context:
            raise too_long(info.context, f"{len(messages)} messages", "messages")
        return messages

    @field_validator("messages")
    @classmethod
    def _few_values_in_calls(cls, messages: list[Message]) -> list[Message]:
        """Arguments are JSON within the body's strings, where nothing has been counted."""
        calls = (call for message in messages for call in message.tool_calls)
        check_counts([call.function.arguments.encode() for call in calls], "the calls' JSON")
        return messages

    @field_validator("tools")
    @classmethod
    def _distinct_names(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two have the same name")
        return tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_of_its_kinds(cls, choice: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(choice)
        except ValidationError:
            kinds = '"none", "auto", "required", a function by its name, or allowed_tools'
            raise ValueError(f"must be {kinds}") from None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _safe_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if "messages" in variables:
            raise refused("chat_template_kwargs", "it cannot set messages")
        # Templates write these for each message, so a long one makes gigabytes of a small body.
        most = MAX_SPECIAL_TOKEN_CHARACTERS
        for name, value in variables.items():
            if name.endswith("_token") and (
                isinstance(value, list | dict) or len(str(value)) > most
            ):
                raise ValueError(f"{name[:200]} must be a text of at most {most} characters")
        return variables

    @property
    def images(self) -> tuple[bytes, ...]:
        return tuple(file for message in self.messages for file in message.images)

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    def dialect(self, codec: TextCodec) -> Dialect:
        template = str(self.chat_template_kwargs.get("chat_template") or "")
        return dialect_of(codec, template, bool(self.offered_tools))

    def render(self, codec: TextCodec) -> str:
        messages = [message.for_template() for message in self.messages]
        tools = [tool.for_template() for tool in self.offered_tools]
        if tools or any(each.tool_calls or each.role == "tool" for each in self.messages):
            return self.dialect(codec).render(codec, messages, tools, self._variables())
        return codec.render_chat(messages, self._variables())

    def _variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        if self.continue_final_message:
            variables["continue_final_message"] = True
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs
