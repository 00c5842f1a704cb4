"""Reads a model's config.json as transformers would, and refuses what cannot run here."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from workers.backends.torch.rope import RopeConfig
from workers.errors import ConfigError

# transformers' values for keys that a config.json leaves out, where they differ by family.
_QWEN: dict[str, float] = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, float]] = {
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
    "granitemoe": {
        "vocab_size": 32000,
        "intermediate_size": 11008,
        "max_position_embeddings": 2048,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1,
        "attention_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
    },
    "mixtral": {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
}
_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GraniteMoeForCausalLM": "granitemoe",
    "MixtralForCausalLM": "mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}

# Keys that mean something only to the families that have a default for them.
_PARTICULAR = {
    "max_window_layers",
    "num_local_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "norm_topk_prob",
    "decoder_sparse_step",
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
}

# Keys that change what a model computes, with the values that leave it as it is built here.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "quantization_config": ({},),
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "shared_intermediate_size": (0,),
    "shared_expert_intermediate_size": (0,),
}
_REMEDY = "Use another model, or --backend vllm"

Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]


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
    num_local_experts: NonNegativeInt = 0
    num_experts_per_tok: PositiveInt = 1
    moe_intermediate_size: PositiveInt | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    embedding_multiplier: Factor = 1
    attention_multiplier: Factor | None = None
    residual_multiplier: Factor = 1
    logits_scaling: Factor = 1

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_scale(self) -> float:
        return self.attention_multiplier or 1 / math.sqrt(self.head_size)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def sparse_layers(self) -> set[int]:
        """Those that have experts in place of an MLP."""
        step = self.decoder_sparse_step
        layers = range(step - 1, self.num_hidden_layers, step) if self.num_local_experts else ()
        dense = self.mlp_only_layers if self.model_type == "qwen3_moe" else None
        return set(layers).difference(dense or ())

    @property
    def has_qkv_bias(self) -> bool:
        return self.model_type == "qwen2" or self.has_output_bias

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias and self.model_type not in ("mistral", "mixtral", "qwen2")

    @property
    def has_mlp_bias(self) -> bool:
        return self.mlp_bias and self.model_type == "llama"

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def windows(self) -> list[int | None]:
        """For each layer, how many tokens a token sees, itself included; None for all."""
        qwen = self.model_type.startswith("qwen")
        slides = self.use_sliding_window if qwen else self.model_type in ("mistral", "mixtral")
        window = self.sliding_window if slides else None
        if self.layer_types is not None:
            return [window if kind == "sliding_attention" else None for kind in self.layer_types]
        first = self.max_window_layers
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
        if self.num_local_experts and len(set(self.windows)) > 1:
            raise ValueError(f"layer_types differ, and {self.model_type} has one for all layers")
        if self.sparse_layers and self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is above the number of experts")
        return self


def read_config(model_dir: Path) -> ModelConfig:
    path = model_dir / "config.json"
    raw = read_json(path)
    family = _family(raw)
    if "num_experts" in raw and family != "granitemoe":  # two names for one key
        raw.setdefault("num_local_experts", raw["num_experts"])
    ignored = _PARTICULAR - _DEFAULTS[family].keys()
    raw = _DEFAULTS[family] | {key: value for key, value in raw.items() if key not in ignored}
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
            f"the torch backend does not support {path}: {'; '.join(problems)}. "
            f"If that is no mistake in the file: {_REMEDY.lower()}"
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
