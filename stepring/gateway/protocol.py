"""The bodies that clients send, and the jobs that they ask for."""

import secrets
from abc import abstractmethod
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import grpc
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from stepring import StepringError, TextCodec
from stepring.gateway.body import parse_json
from stepring.gateway.input_threads import GilShare
from stepring.gateway.names import ModelCard
from stepring.gateway.prompts import tokenize, too_long
from stepring.gateway.routing import Job
from stepring.v1 import executor_pb2 as pb

MAX_CHOICES = 128
MAX_SPECIAL_TOKEN_CHARACTERS = 256
# Labels, and hints on cost or speed. No value of theirs changes an answer.
IGNORED = {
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
}
# Parameters that are not implemented, each with the values that ask for nothing.
HARMLESS: dict[str, list[JsonValue]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include_obfuscation": [False],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    # An answer has these, and clients send answers back as messages.
    "annotations": [[]],
    "refusal": [""],
    "tool_calls": [[]],
    # vLLM's.
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "continue_final_message": [False],
    "continuous_usage_stats": [False],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "priority": [0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "use_beam_search": [False],
}
# Sampling reads 0 as "keep all", and OpenAI as "keep the likeliest".
SMALLEST_TOP_P = 1e-30

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]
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
        fields, kept, has_unknown = cls.__pydantic_fields__, {}, False
        for key, value in given.items():
            if value is None or key in IGNORED or value in HARMLESS.get(key, ()):
                continue
            if key in fields or not has_unknown:  # each unknown one would make an error
                kept[key] = value
                has_unknown |= key not in fields
        return kept


class StreamOptions(OpenAIBaseModel):
    include_usage: bool = False


class GenerationRequest(OpenAIBaseModel):
    """What both endpoints take."""

    prompt_field: ClassVar[str]

    model: str
    max_tokens: Length | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Fraction = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=16), FIRST_ERROR] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Not OpenAI's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Fraction = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    stop_token_ids: Annotated[TokenIds, Field(max_length=256)] = []
    ignore_eos: bool = False
    thinking_budget: Count | None = None

    _models_max_tokens: int = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes | bytearray, longest_context: int | None = None) -> Self:
        try:
            return cls.model_validate(parse_json(body), context=longest_context)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
        field = ".".join(map(str, error["loc"]))[:200]
        why = "stepring does not support it" if error["type"] == "extra_forbidden" else error["msg"]
        raise invalid(f"{field or 'the body'}: {why.removeprefix('Value error, ')}", field)

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """How many likeliest tokens to show for each token; None for no logprobs at all."""

    @property
    def choices(self) -> int:
        return self.n

    @abstractmethod
    def encode(self, codec: TextCodec, max_model_len: int, share: GilShare) -> list[list[int]]:
        """Runs in a thread."""

    def take_defaults(self, defaults: pb.SamplingDefaults) -> None:
        """The model's, for what the request leaves out."""
        for field, value in defaults.ListFields():
            if field.name in self.model_fields_set and getattr(self, field.name) is not None:
                continue
            if field.name == "max_tokens":  # unlike a request's own, it need not fit
                self.max_tokens, self._models_max_tokens = None, value
            else:
                setattr(self, field.name, list(value) if field.name == "stop" else value)

    def jobs(self, card: ModelCard, prompts: list[list[int]]) -> list[Job]:
        """`n` for each prompt, in the order of the choices."""
        longest = max(map(len, prompts))
        if longest + (self.max_tokens or 1) > card.max_model_len:
            asked = f"{longest} in the prompt and {self.max_tokens or 'at least 1'} in the answer"
            raise too_long(card.max_model_len, asked, self.prompt_field)
        return [
            Job(card, prompt, self._sampling(index), self.ignore_eos)
            for prompt in prompts
            for index in range(self.n)
        ]

    def _sampling(self, index: int) -> pb.Sampling:
        return pb.Sampling(
            max_tokens=self.max_tokens or self._models_max_tokens,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=max(self.top_p, SMALLEST_TOP_P),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=secrets.randbits(64) if self.seed is None else (self.seed + index) % 2**64,
            logprobs=self.top_count,
            stop_token_ids=self.stop_token_ids,
            thinking_budget=self.thinking_budget,
        )


class CompletionRequest(GenerationRequest):
    prompt_field = "prompt"

    prompt: Annotated[list[str], FIRST_ERROR] | Annotated[list[TokenIds], FIRST_ERROR]
    max_tokens: Length | None = 16
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_batch(cls, prompt: object, validate: ValidatorFunctionWrapHandler) -> object:
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        try:
            return validate(prompt if is_batch else [prompt])
        except ValidationError:
            raise ValueError("must be a text, a list of token ids, or a list of either") from None

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def encode(self, codec: TextCodec, max_model_len: int, share: GilShare) -> list[list[int]]:
        work = partial(tokenize, self.prompt, codec, max_model_len, self.prompt_field)
        return share.call(work) if codec.encodes_in_python else work()


class TextPart(OpenAIBaseModel):
    type: Literal["text"]
    text: str


class Message(OpenAIBaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], FIRST_ERROR]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
        } | ({"name": self.name} if self.name else {})


class ChatCompletionRequest(GenerationRequest):
    prompt_field = "messages"

    messages: Annotated[list[Message], Field(min_length=1), FIRST_ERROR]
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("messages", mode="before")
    @classmethod
    def _may_fit(cls, messages: object, info: ValidationInfo) -> object:
        if isinstance(messages, list) and info.context and len(messages) > info.context:
            raise too_long(info.context, f"{len(messages)} messages", "messages")
        return messages

    @field_validator("chat_template_kwargs")
    @classmethod
    def _short_special_tokens(cls, variables: dict[str, Any]) -> dict[str, Any]:
        """Templates write these for each message, so a long one makes gigabytes of a small body."""
        most = MAX_SPECIAL_TOKEN_CHARACTERS
        for name, value in variables.items():
            if name.endswith("_token") and (
                isinstance(value, list | dict) or len(str(value)) > most
            ):
                raise ValueError(f"{name[:200]} must be a text of at most {most} characters")
        return variables

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "messages" in self.chat_template_kwargs:
            raise invalid("chat_template_kwargs: it cannot set messages", "chat_template_kwargs")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs: it needs logprobs to be true", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens: it differs from max_completion_tokens", "max_tokens")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def encode(self, codec: TextCodec, max_model_len: int, share: GilShare) -> list[list[int]]:
        def render() -> str:
            messages = [message.for_template() for message in self.messages]
            return codec.render_chat(messages, self.chat_template_kwargs)

        texts = [share.call(render)]
        work = partial(
            tokenize, texts, codec, max_model_len, self.prompt_field, add_special_tokens=False
        )
        return share.call(work) if codec.encodes_in_python else work()


def invalid(message: str, field: str) -> StepringError:
    return StepringError(grpc.StatusCode.INVALID_ARGUMENT, message, field)
