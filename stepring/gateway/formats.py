"""The two ways to ask for an answer's format: OpenAI's and vLLM's."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stepring.gateway.fields import FIRST_ERROR, OpenAIBaseModel
from stepring.v1 import executor_pb2 as pb

Schema = dict[str, Any]
ANY_OBJECT: Schema = {"type": "object"}


class JsonSchema(OpenAIBaseModel):
    name: str = ""
    description: str = ""
    schema_: Schema = Field(ANY_OBJECT, alias="schema")
    strict: bool = False  # it is enforced either way


class ResponseFormat(OpenAIBaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self

    @property
    def answers_schema(self) -> Schema:
        return self.json_schema.schema_ if self.json_schema else ANY_OBJECT

    def as_grammar(self) -> pb.Grammar:
        if self.json_schema:
            return pb.Grammar(json_schema=json.dumps(self.answers_schema, ensure_ascii=False))
        return pb.Grammar(json_object=True)


class StructuredOutputs(OpenAIBaseModel):
    json_: Any = Field(None, alias="json")  # a schema, or its JSON
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1), FIRST_ERROR] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        kinds = self.json_, self.regex, self.choice, self.grammar, self.structural_tag
        if sum(kind is not None for kind in kinds) + self.json_object != 1:
            names = "json, json_object, regex, choice, grammar and structural_tag"
            raise ValueError(f"must have exactly one of {names}")
        return self

    def as_grammar(self) -> pb.Grammar:
        grammar = pb.Grammar(compact_json=self.disable_any_whitespace)
        if isinstance(self.json_, str):
            grammar.json_schema = self.json_
        elif self.json_ is not None:
            grammar.json_schema = json.dumps(self.json_, ensure_ascii=False)
        elif self.regex is not None:
            grammar.regex = self.regex
        elif self.choice:
            grammar.choice.texts.extend(self.choice)
        elif self.grammar is not None:
            grammar.context_free = self.grammar
        elif self.structural_tag is not None:
            grammar.structural_tag = self.structural_tag
        else:
            grammar.json_object = True
        return grammar
