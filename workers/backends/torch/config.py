"""Reads a model's config.json as transformers would, and refuses what cannot run here."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator

from workers.backends.torch.rope import RopeConfig
from workers.errors import ConfigError

# transformers' values for keys that a config.json leaves out, where they differ by family.
_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_FAMILIES = {f"{family.capitalize()}ForCausalLM": family for family in _DEFAULTS}

# Keys that change what a model computes, with the values that leave it as it is built here.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "quantization_config": ({},),
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}
_REMEDY = "Use another model, or --backend vllm"


class ModelConfig(BaseModel):
    """The fields have config.json's names."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_parameters: RopeConfig
    dtype: str | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2" or self.has_output_bias

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias and self.model_type in ("llama", "qwen3")

    @property
    def has_mlp_bias(self) -> bool:
        return self.mlp_bias and self.model_type == "llama"

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    @property
    def windows(self) -> list[int | None]:
        """For each layer, how many tokens a token sees, itself included; None for all."""
        qwen = self.model_type.startswith("qwen")
        slides = self.use_sliding_window if qwen else self.model_type == "mistral"
        window = self.sliding_window if slides else None
        if self.layer_types is not None:
            return [window if kind == "sliding_attention" else None for kind in self.layer_types]
        first = self.max_window_layers if qwen else 0
        return [window if layer >= first else None for layer in range(self.num_hidden_layers)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads is no multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"head_dim is {self.head_size}, and RoPE needs pairs")
        if len(self.windows) != self.num_hidden_layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        if any(window is not None and window < 1 for window in self.windows):
            raise ValueError("sliding_window is below 1")
        if "sliding_attention" in (self.layer_types or ()) and not any(self.windows):
            raise ValueError("layer_types has sliding_attention, but no sliding_window is in use")
        return self


def read_config(model_dir: Path) -> ModelConfig:
    path = model_dir / "config.json"
    raw = read_json(path)
    family = _family(raw)
    raw = _DEFAULTS[family] | raw
    problems = [
        f"{key} is {json.dumps(raw[key])[:200]}"
        for key, neutral in _NEUTRAL.items()
        if raw.get(key) not in (None, *neutral)
    ]
    raw |= {
        "model_type": family,
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
        "rope_parameters": _rope_parameters(raw),
    }
    try:
        config = ModelConfig.model_validate(raw)
    except ValidationError as error:
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] == "value_error":
                problems.append(fault["msg"].removeprefix("Value error, "))
            else:
                problems.append(f"{key} is {json.dumps(fault['input'])[:200]} ({fault['msg']})")
    if problems:
        raise ConfigError(
            f"the torch backend does not support {path}: {'; '.join(problems)}. {_REMEDY}"
        )
    return config


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}. Download the model again") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no JSON object. Download the model again")
    return content


def _family(raw: dict[str, Any]) -> str:
    """A config that names both an architecture and a model type must agree with itself."""
    architectures, model_type = raw.get("architectures"), raw.get("model_type")
    for architecture, family in _FAMILIES.items():
        if architectures == [architecture] and model_type in (family, None):
            return family
        if not architectures and model_type == family:
            return family
    raise ConfigError(
        f"the torch backend does not support the architecture {architectures} with model_type "
        f"{model_type!r}; it runs {', '.join(_FAMILIES)}. {_REMEDY}"
    )


def _rope_parameters(raw: dict[str, Any]) -> object:
    """Gathers what older configs spread over rope_scaling and the top level."""
    inner = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(inner, dict):
        return inner
    original = "original_max_position_embeddings"
    merged = {
        "rope_type": inner.get("type"),
        "rope_theta": raw.get("rope_theta"),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        "max_position_embeddings": raw["max_position_embeddings"],
        **inner,
        original: raw.get(original) or inner.get(original) or raw["max_position_embeddings"],
    }
    return {key: value for key, value in merged.items() if value is not None}
