"""What the daemon knows of a model. It reads the files as data, since transformers loads torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from executor.config.topology import Shape
from executor.errors import ConfigError
from stepring.v1.executor_pb2 import Thinking, Tokenizer

Parsed = TypeVar("Parsed", bound=BaseModel)


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None

    @property
    def eos(self) -> list[int]:
        ids = self.eos_token_id
        return [ids] if isinstance(ids, int) else ids or []


class _Rope(BaseModel):
    kind: str | None = Field(None, alias="rope_type")
    type: str | None = None
    factor: float | None = None
    original_max_position_embeddings: int | None = None


class _Config(_Generation):
    architectures: list[str] = Field(min_length=1)
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt | None = None
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    num_attention_heads: int | None = None
    experts: int | None = Field(
        None, validation_alias=AliasChoices("num_local_experts", "num_experts", "n_routed_experts")
    )
    expert_width: int | list[int] | None = Field(
        None, validation_alias=AliasChoices("moe_intermediate_size", "intermediate_size")
    )

    @property
    def shape(self) -> Shape:
        width = self.expert_width if isinstance(self.expert_width, int) else 0
        return Shape(self.num_attention_heads or 0, self.experts or 0, width)

    @property
    def context_length(self) -> int | None:
        length, rope = self.max_position_embeddings, self.rope_scaling or self.rope_parameters
        # These two stretch the context, and their users often leave max_position_embeddings as is.
        if length and rope and rope.factor and (rope.kind or rope.type) in ("linear", "yarn"):
            return max(length, int((rope.original_max_position_embeddings or length) * rope.factor))
        return length


class _Template(BaseModel):
    name: str
    template: str


class _Tokenizer(BaseModel, extra="allow"):
    chat_template: str | list[_Template] | None = None


@dataclass(frozen=True)
class Model:
    folder: Path
    architecture: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    shape: Shape
    config: dict[str, Any]
    thinking: Thinking | None = None


def read_model(folder: Path, max_model_len: int | None) -> Model:
    config = _parse(_Config, folder / "config.json")
    eos = config.eos
    if (generation := folder / "generation_config.json").exists():
        eos = _parse(_Generation, generation).eos + eos

    limit = config.context_length
    if not (length := max_model_len or limit):
        raise ConfigError(f"{folder}/config.json gives no length limit; set --max-model-len")
    if limit and length > limit:
        raise ConfigError(f"--max-model-len {length} is past the model's limit of {limit}")
    return Model(
        folder=folder,
        architecture=config.architectures[0],
        vocab_size=config.vocab_size,
        max_model_len=length,
        eos_token_ids=tuple(id_ for id_ in dict.fromkeys(eos) if 0 <= id_ < config.vocab_size),
        shape=config.shape,
        config=_read_json(folder / "config.json"),
    )


def read_tokenizer(folder: Path) -> Tokenizer:
    settings = folder / "tokenizer_config.json"
    config = _parse(_Tokenizer, settings) if settings.exists() else _Tokenizer()
    template = config.chat_template or ""
    if (template_file := folder / "chat_template.jinja").exists():
        template = read_text(template_file)
    elif isinstance(template, list):
        template = next((each.template for each in template if each.name == "default"), "")
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in (config.model_extra or {}).items()
        if name.endswith("_token")
    }
    return Tokenizer(
        tokenizer_json=read_text(folder / "tokenizer.json"),
        chat_template=template,
        special_tokens={name: text for name, text in tokens.items() if isinstance(text, str)},
    )


def _parse(shape: type[Parsed], path: Path) -> Parsed:
    content = _read_json(path)
    try:
        # A model with more than text keeps the language model's numbers one level down.
        return shape.model_validate((content.get("text_config") or {}) | content)
    except ValidationError as error:
        raise ConfigError(
            *(f"{path}: {each['loc'][0]}: {each['msg']}" for each in error.errors())
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the model's {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
