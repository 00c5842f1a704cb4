"""What the daemon knows of a model. The fork server has transformers work it out."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from executor.config.settings import Settings
from executor.config.topology import Shape
from executor.errors import ConfigError, Fault
from stepring.chat_template import with_template
from stepring.v1.executor_pb2 import Thinking, Tokenizer
from stepring.v1.worker_pb2 import Failure, Resolve, ResolvedModel, Vocabulary


@dataclass(frozen=True)
class Model:
    folder: Path
    architecture: str
    vocab_size: int
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    shape: Shape
    # See ResolvedModel.config.
    config: dict[str, Any]
    # Empty if `no_tokenizer` says why.
    tokenizer: Tokenizer = field(repr=False)
    no_tokenizer: str
    vocabulary: Vocabulary = field(repr=False)
    thinking: Thinking | None
    notes: tuple[str, ...]
    chat_template: str = field(default="", repr=False)  # that the settings put into `tokenizer`


def trusts_remote_code(settings: Settings) -> bool:
    return settings.backend_options.get("trust_remote_code") is True


def with_chat_template(model: Model, source: str) -> Model:
    if source and model.no_tokenizer:
        raise ConfigError(f"--chat-template needs a tokenizer, and {model.no_tokenizer}")
    return replace(model, tokenizer=with_template(model.tokenizer, source), chat_template=source)


def resolve_call(settings: Settings, folder: Path) -> Resolve:
    overrides = settings.backend_options.get("hf_overrides")
    return Resolve(
        model_dir=str(folder),
        name=settings.model,
        trust_remote_code=trusts_remote_code(settings),
        hf_overrides=json.dumps(overrides) if overrides else "",
        thinking_start=settings.thinking_start or "",
        thinking_stop=settings.thinking_stop or "",
        early_stopping_text=settings.early_stopping_text or "",
    )


def make_model(settings: Settings, folder: Path, resolved: ResolvedModel) -> Model:
    if resolved.HasField("failure"):
        kind = ConfigError if resolved.failure.kind == Failure.KIND_CONFIG else Fault
        raise kind(resolved.failure.message)
    config, limit = json.loads(resolved.config), resolved.length_limit
    if not (length := settings.max_model_len or limit or resolved.tokenizer_length):
        raise ConfigError(f"{folder}/config.json gives no length limit; set --max-model-len")
    if limit and length > limit:
        raise ConfigError(f"--max-model-len {length} is past the model's limit of {limit}")

    def number(*names: str) -> int:
        return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

    size = number("vocab_size")
    return Model(
        folder=folder,
        architecture=str((config.get("architectures") or [config["model_type"]])[0]),
        vocab_size=size,
        max_model_len=length,
        eos_token_ids=tuple(id_ for id_ in dict.fromkeys(resolved.eos_token_ids) if id_ < size),
        shape=Shape(
            number("num_attention_heads"),
            number("num_local_experts", "num_experts", "n_routed_experts"),
            number("moe_intermediate_size", "intermediate_size"),
            number("num_hidden_layers", "n_layer", "num_layers"),
        ),
        config=config,
        tokenizer=resolved.tokenizer,
        no_tokenizer=resolved.no_tokenizer,
        vocabulary=resolved.vocabulary,
        thinking=resolved.thinking if resolved.HasField("thinking") else None,
        notes=(*resolved.notes, *filter(None, [resolved.no_tokenizer])),
    )
