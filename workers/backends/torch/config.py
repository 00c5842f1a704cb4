"""The part of a resolved config that this backend runs. It refuses the rest."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from stepring.v1.worker_pb2 import Spec
from workers.backends.torch.rope import RopeConfig
from workers.errors import ConfigError

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GraniteMoeForCausalLM": "granitemoe",
    "MixtralForCausalLM": "mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}

# Keys that transformers' model of a family reads. It passes over those of the other families.
_EXPERTS = {"num_local_experts", "num_experts_per_tok"}
_PARTICULAR = {
    "qwen2": {"max_window_layers"},
    "qwen3": {"max_window_layers"},
    "mixtral": _EXPERTS,
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step"},
    "granitemoe": _EXPERTS
    | {"embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"},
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
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    tie_word_embeddings: bool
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


def model_config(spec: Spec) -> ModelConfig:
    raw = json.loads(spec.model_config)
    family = _family(raw)
    ignored = set().union(*_PARTICULAR.values()) - _PARTICULAR.get(family, set())
    raw = {key: value for key, value in raw.items() if key not in ignored}
    problems = [
        f"{key} is {json.dumps(raw[key])[:200]}"
        for key, neutral in _NEUTRAL.items()
        if raw.get(key) not in (None, *neutral)
    ]
    raw["model_type"] = family
    if isinstance(rope := raw.get("rope_parameters"), dict):
        length = raw["max_position_embeddings"]
        lengths = {"max_position_embeddings": length, "original_max_position_embeddings": length}
        raw["rope_parameters"] = lengths | {k: v for k, v in rope.items() if v is not None}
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
            f"the torch backend does not support {spec.model_dir}/config.json: "
            f"{'; '.join(problems)}. If that is no mistake in the file: {_REMEDY.lower()}"
        )
    return config


def _family(raw: dict[str, Any]) -> str:
    """A config that names both an architecture and a model type must agree with itself."""
    architectures, model_type = raw.get("architectures"), raw["model_type"]
    if model_type == "ministral":  # transformers' name for a Mistral that has layer_types
        model_type = "mistral"
    for architecture, family in _FAMILIES.items():
        if model_type == family and architectures in ([architecture], [], None):
            return family
    raise ConfigError(
        f"the torch backend does not support the architecture {architectures} with model_type "
        f"{model_type!r}; it runs {', '.join(_FAMILIES)}. {_REMEDY}"
    )
