"""The tools that a request offers, and its choice among them."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from stepring.gateway.fields import FIRST_ERROR, OpenAIBaseModel
from stepring.gateway.tools.forms import NAME_CHARACTER

MAX_TOOLS = 512
ToolName = Annotated[str, Field(max_length=128, pattern=f"^{NAME_CHARACTER}+$")]


class Function(OpenAIBaseModel):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _of_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError('must be a JSON schema of the type "object"')
        return schema

    def signature(self) -> dict[str, frozenset[str]]:
        properties = self.parameters.get("properties")
        if not isinstance(properties, dict):
            return {}
        return {name: frozenset(_types(schema)) for name, schema in properties.items()}


class Tool(OpenAIBaseModel):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = {key: value for key, value in self.function if key != "strict"}
        return {"type": self.type, "function": function}


class FunctionName(OpenAIBaseModel):
    name: ToolName


class NamedTool(OpenAIBaseModel):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(OpenAIBaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS), FIRST_ERROR]


class SomeTools(OpenAIBaseModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | SomeTools


def _types(schema: object) -> list[str]:
    if not isinstance(schema, dict):
        return []
    found = [each for each in _listed(schema.get("type")) if isinstance(each, str)]
    found += ["string" for each in _listed(schema.get("enum", [])) if isinstance(each, str)]
    options = _listed(schema.get("anyOf", schema.get("oneOf", [])))
    return found + [each for option in options for each in _types(option)]


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
