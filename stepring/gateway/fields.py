"""What the models of all bodies have in common."""

from functools import cache
from typing import Annotated, Self

import grpc
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from stepring import StepringError
from stepring.gateway.body import parse_json

# Where a model has no field of the name. No value of these changes an answer.
IGNORED = {
    # Labels, and hints on cost or speed.
    "cache_control",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
    # Clients add these to an answer, and send it back as a message.
    "index",
    "parsed",
    "parsed_arguments",
    "provider_specific_fields",
}
# Parameters that are not implemented there, each with the values that ask for nothing.
HARMLESS: dict[str, list[JsonValue]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "modalities": [["text"]],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    # An answer has these.
    "annotations": [[]],
    "refusal": [""],
    # vLLM's.
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "continuous_usage_stats": [False],
    "disable_additional_properties": [False],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "priority": [0],
    "return_token_ids": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "use_beam_search": [False],
}

Count = Annotated[int, Field(ge=0, lt=2**31)]
# Or a long list of wrong items would make as long a list of errors.
FIRST_ERROR = Field(fail_fast=True)
TokenIds = Annotated[list[Count], FIRST_ERROR]


class OpenAIBaseModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        fields, kept, has_unknown = _keys_of(cls), {}, False
        for key, value in given.items():
            if value is None:
                continue
            if key in fields:
                kept[key] = value
            # Each unknown one would make an error.
            elif not (has_unknown or key in IGNORED or value in HARMLESS.get(key, ())):
                kept[key], has_unknown = value, True
        return kept


class RequestBody(OpenAIBaseModel):
    @classmethod
    def parse(cls, body: bytes | bytearray, longest_context: int | None = None) -> Self:
        try:
            return cls.model_validate(parse_json(body), context=longest_context)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
        field = ".".join(map(str, error["loc"]))[:200]
        why = "stepring does not support it" if error["type"] == "extra_forbidden" else error["msg"]
        raise refused(field, why.removeprefix("Value error, "))


@cache
def _keys_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def refused(field: str, why: str) -> StepringError:
    return StepringError(grpc.StatusCode.INVALID_ARGUMENT, f"{field or 'the body'}: {why}", field)
