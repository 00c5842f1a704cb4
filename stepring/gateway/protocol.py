"""The bodies that ask for an answer, and the jobs that they come to."""

import secrets
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from stepring import TextCodec
from stepring._shared.image_limits import FIELD, past_limits
from stepring.gateway.conversation import Conversation
from stepring.gateway.fields import (
    FIRST_ERROR,
    Count,
    OpenAIBaseModel,
    RequestBody,
    TokenIds,
    refused,
)
from stepring.gateway.formats import ResponseFormat, StructuredOutputs
from stepring.gateway.input_threads import GilShare
from stepring.gateway.names import ModelCard
from stepring.gateway.prompts import tokenize_in, too_long
from stepring.gateway.readers import ChatReading, CompletionReading
from stepring.gateway.responses import (
    ChatResponseBuilder,
    CompletionResponseBuilder,
    ResponseBuilder,
)
from stepring.gateway.routing import Job
from stepring.gateway.thinking import ThinkingRules
from stepring.gateway.tool_calling import ToolCalling
from stepring.v1 import executor_pb2 as pb

MAX_CHOICES = 128
MAX_LOGIT_BIAS = 1024
MAX_ALLOWED_TOKENS = 1 << 18
# Each choice has its own copy of the grammar and the lists of tokens.
MAX_OPTION_BYTES = 16 << 20
MAX_CHOICES_IMAGE_BYTES = 128 << 20  # each also sends the images
# Sampling reads 0 as "keep all", and OpenAI as "keep the likeliest".
SMALLEST_TOP_P = 1e-30

Length = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TokenIdAsText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]


@dataclass(frozen=True)
class Plan:
    """All that is kept of a request while it runs."""

    jobs: list[Job]  # `n` for each prompt, in the order of the choices
    reading: CompletionReading | ChatReading
    reply: ResponseBuilder
    is_streamed: bool
    streams_usage: bool
    grammar_field: str  # that the grammar came from


class StreamOptions(OpenAIBaseModel):
    include_usage: bool = False


class GenerationRequest(RequestBody):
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
    stop: Annotated[list[ShortText], Field(max_length=16), FIRST_ERROR] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[TokenIdAsText, Bias] = {}
    response_format: ResponseFormat | None = None

    # Not OpenAI's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Fraction = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    stop_token_ids: Annotated[TokenIds, Field(max_length=256)] = []
    ignore_eos: bool = False
    thinking_budget: Count | None = None
    min_tokens: Count = 0
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)] = []
    bad_words: Annotated[list[ShortText], Field(max_length=256), FIRST_ERROR] = []
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    _models_max_tokens: int = 0

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_enough(cls, bias: object) -> object:
        """Before each wrong entry has made an error."""
        if isinstance(bias, dict) and len(bias) > MAX_LOGIT_BIAS:
            raise ValueError(f"must have at most {MAX_LOGIT_BIAS} entries")
        return bias

    @field_validator("response_format")
    @classmethod
    def _text_is_none(cls, format_: ResponseFormat) -> ResponseFormat | None:
        return None if format_.type == "text" else format_

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self.response_format and self.structured_outputs:
            raise refused("structured_outputs", "it cannot go with a response_format")
        return self

    @property
    @abstractmethod
    def top_count(self) -> int | None:
        """How many likeliest tokens to show for each token; None for no logprobs at all."""

    @property
    def choices(self) -> int:
        return self.n

    @abstractmethod
    def plan(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Plan:
        """Runs in a thread, and perhaps twice."""

    def take_defaults(self, defaults: pb.SamplingDefaults) -> None:
        """The model's, for what the request leaves out."""
        for field, value in defaults.ListFields():
            if field.name in self.model_fields_set and getattr(self, field.name) is not None:
                continue
            if field.name == "max_tokens":  # unlike a request's own, it need not fit
                self.max_tokens, self._models_max_tokens = None, value
            elif field.name != "stop":
                setattr(self, field.name, value)
            elif not (self.response_format or self.structured_outputs):  # it would break those
                self.stop = list(value)

    def _sampling(self, codec: TextCodec) -> pb.Sampling:
        """What the choices have in common."""
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise refused("min_tokens", f"it is over the {self.max_tokens} of max_tokens")
        if self._models_max_tokens:
            max_tokens = max(self._models_max_tokens, self.min_tokens)
        else:
            max_tokens = 0 if self.max_tokens is None else max(self.max_tokens, 1)
        format_ = self.response_format or self.structured_outputs
        return pb.Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=max(self.top_p, SMALLEST_TOP_P),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logprobs=self.top_count,
            stop_token_ids=self.stop_token_ids,
            thinking_budget=self.thinking_budget,
            grammar=format_.as_grammar() if format_ else None,
            logit_bias={int(id_): bias for id_, bias in self.logit_bias.items()},
            allowed_token_ids=self.allowed_token_ids,
            min_tokens=self.min_tokens,
            bad_words=codec.spellings(self.bad_words),
        )

    def _plan(
        self,
        card: ModelCard,
        prompts: list[list[int]],
        sampling: pb.Sampling,
        reading: CompletionReading | ChatReading,
        reply: ResponseBuilder,
        grammar_field: str = "",
        images: tuple[bytes, ...] = (),
    ) -> Plan:
        longest = max(map(len, prompts))
        if longest + (self.max_tokens or 1) > card.max_model_len:
            asked = f"{longest} in the prompt and {self.max_tokens or 'at least 1'} in the answer"
            raise too_long(card.max_model_len, asked, self.prompt_field)
        if (size := sampling.ByteSize()) * self.choices > MAX_OPTION_BYTES:
            why = f"{self.choices} choices with {size} bytes of grammar and token lists each"
            raise refused("n", f"{why} are over the limit of {MAX_OPTION_BYTES} in all")
        if (size := sum(map(len, images))) * self.choices > MAX_CHOICES_IMAGE_BYTES:
            why = f"{self.choices} choices with {size} bytes of images each"
            raise refused("n", f"{why} are over the limit of {MAX_CHOICES_IMAGE_BYTES} in all")
        jobs = [
            Job(
                card,
                prompt,
                self._seeded(sampling, index),
                self.ignore_eos,
                self.cache_salt,
                images=images,
            )
            for prompt in prompts
            for index in range(self.n)
        ]
        format_field = "response_format" if self.response_format else "structured_outputs"
        usage = self.stream_options.include_usage
        return Plan(jobs, reading, reply, self.stream, usage, grammar_field or format_field)

    def _seeded(self, sampling: pb.Sampling, index: int) -> pb.Sampling:
        seed = secrets.randbits(64) if self.seed is None else (self.seed + index) % 2**64
        seeded = pb.Sampling(seed=seed)
        seeded.MergeFrom(sampling)
        return seeded


class CompletionRequest(GenerationRequest):
    prompt_field = "prompt"

    prompt: Annotated[list[str], FIRST_ERROR] | Annotated[list[TokenIds], FIRST_ERROR]
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None
    echo: bool = False

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _as_batch(cls, prompt: object, validate: ValidatorFunctionWrapHandler) -> object:
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        try:
            return validate(prompt if is_batch else [prompt])
        except ValidationError:
            raise ValueError("must be a text, a list of token ids, or a list of either") from None

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise refused("max_tokens", "it must be greater than or equal to 1, unless with echo")
        return self

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def plan(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Plan:
        prompts = tokenize_in(share, self.prompt, codec, card.max_model_len, self.prompt_field)
        return share.call(partial(self._plan_for, prompts, codec, card))

    def _plan_for(self, prompts: list[list[int]], codec: TextCodec, card: ModelCard) -> Plan:
        sampling, echoed = self._sampling(codec), []
        if sampling.HasField("grammar") and self.thinking_budget is None:
            # A completion's thinking is part of its text, and all of that has to match.
            sampling.grammar.includes_thinking = True
        if self.echo:
            texts = (each if isinstance(each, str) else None for each in self.prompt)
            echoed = [text for text in texts for _ in range(self.n)]
            if self.logprobs is not None:
                sampling.prompt_logprobs = self.logprobs
        reading = CompletionReading(codec, self.stop, echoed, self.max_tokens == 0)
        has_logprobs = self.logprobs is not None
        reply = CompletionResponseBuilder(card.name, codec, sum(map(len, prompts)), has_logprobs)
        return self._plan(card, prompts, sampling, reading, reply)


class ChatCompletionRequest(GenerationRequest, Conversation):
    prompt_field = "messages"

    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refused("top_logprobs", "it needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise refused("max_tokens", "it differs from max_completion_tokens")
        if self.tool_choice not in ("none", "auto") and not self.tools:
            raise refused("tool_choice", "it needs tools")
        if self.offered_tools and self.structured_outputs:
            raise refused("structured_outputs", "it cannot go with tools, as response_format can")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def plan(self, codec: TextCodec, card: ModelCard, share: GilShare) -> Plan:
        if why := past_limits(self.images, card.max_images, card.no_images):
            raise refused(FIELD, why)
        texts, limit = [share.call(partial(self.render, codec))], card.max_model_len
        [prompt] = tokenize_in(share, texts, codec, limit, "messages", add_special_tokens=False)
        return share.call(partial(self._plan_for, prompt, codec, card))

    def _plan_for(self, prompt: list[int], codec: TextCodec, card: ModelCard) -> Plan:
        sampling = self._sampling(codec)
        thinking = ThinkingRules.after(prompt, card)
        if thinking and codec.token_bytes(thinking.stop_id).decode(errors="replace") in self.stop:
            sampling.stop_token_ids.append(thinking.stop_id)  # no stop string sees it
        reading, grammar_field = ChatReading(codec, self.stop, thinking), ""
        if self.offered_tools:
            calling = ToolCalling(self, self.parallel_tool_calls, codec)
            format_ = self.response_format
            if grammar := calling.grammar(format_.answers_schema if format_ else None):
                sampling.grammar.context_free, grammar_field = grammar, "tools"
            stops = self.stop
            if calling.is_required:  # nothing may stop it within a call
                stops, ends = [], set(self.stop_token_ids).intersection(codec.special_ids)
                ends.difference_update(calling.markers)
                if ends or card.eos_token_ids:  # or the grammar would have none to end with
                    sampling.stop_token_ids[:] = sorted(ends)
            reading = ChatReading(codec, stops, thinking, calling.rules, calling.markers)
        elif self.tools and (id_ := codec.added_ids.get(self.dialect(codec).form.markers[0])):
            sampling.bad_words.add(token_ids=[id_])  # earlier calls would tempt the model
        reply = ChatResponseBuilder(
            card.name,
            codec,
            len(prompt),
            self.logprobs,
            may_think=bool(thinking),
            may_call=bool(reading.calls),
        )
        return self._plan(card, [prompt], sampling, reading, reply, grammar_field, self.images)
