"""Rotary position embeddings, with the scalings that depend on a token's position alone."""

import math
from typing import Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor

from workers import kernels

CosSin = tuple[Tensor, Tensor]


class RopeConfig(BaseModel):
    """config.json's rope_parameters.

    "dynamic" and "longrope" are left out: they change every angle with the length reached so far,
    so the tokens would depend on how a prompt was chunked.
    """

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = 1.0
    max_position_embeddings: PositiveFloat
    original_max_position_embeddings: PositiveFloat
    factor: PositiveFloat | None = None
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # yarn
    attention_factor: PositiveFloat | None = None
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.partial_rotary_factor != 1:
            raise ValueError(f"partial_rotary_factor is {self.partial_rotary_factor}")
        if self.factor is None and self.rope_type in ("linear", "llama3"):
            raise ValueError(f"{self.rope_type} RoPE scaling has no factor")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor is not below high_freq_factor")
        for key, value in (self.model_extra or {}).items():
            if isinstance(value, dict | list):  # parameters by layer type, or by axis
                raise ValueError(f"rope_parameters has {key}")
        return self


class RotaryEmbedding:
    def __init__(self, config: RopeConfig, head_size: int, device: torch.device) -> None:
        frequencies, magnitude = _scaled(config, head_size)
        self._frequencies = frequencies.repeat(2).to(device)
        self._magnitude = magnitude
        signs = torch.tensor([-1.0, 1.0]).repeat_interleave(head_size // 2)
        self._signed_magnitude = (signs * magnitude).to(device)

    def cos_sin(self, positions: Tensor, dtype: torch.dtype) -> CosSin:
        """What `rotate` needs for these positions, in every layer."""
        angles = positions.float()[:, None, None] * self._frequencies
        cos, sin = angles.cos() * self._magnitude, angles.sin() * self._signed_magnitude
        return cos.to(dtype), sin.to(dtype)


def rotate(heads: Tensor, cos_sin: CosSin) -> None:
    """In place, on (tokens, heads, head size). Element i pairs with element i + head size / 2."""
    cos, sin = cos_sin
    if kernels.accepts(heads):
        kernels.rotate(heads, cos, sin)
    else:
        partners = heads.roll(heads.shape[-1] // 2, dims=-1)
        heads.mul_(cos).addcmul_(partners, sin)


def _scaled(config: RopeConfig, head_size: int) -> tuple[Tensor, float]:
    """Each pair's radians per token, and the factor on the rotated vector's length."""
    pairs = torch.arange(head_size // 2, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (2 * pairs / head_size)
    context = config.original_max_position_embeddings
    factor = config.factor or config.max_position_embeddings / context
    magnitude = 1.0
    # A scaling says how far each pair goes from its own speed (0) to that over `factor` (1).
    match config.rope_type:
        case "default":
            return frequencies, magnitude
        case "linear":
            slowing = torch.ones_like(pairs)
        case "llama3":
            circles = context * frequencies / math.tau
            low, high = config.low_freq_factor, config.high_freq_factor
            slowing = (high - circles) / (high - low)
        case "yarn":
            first, last = (
                head_size / 2 * math.log(context / (beta * math.tau), config.rope_theta)
                for beta in (config.beta_fast, config.beta_slow)
            )
            if config.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_size - 1)
            slowing = (pairs - first) / (last - first or 0.001)
            magnitude = config.attention_factor or _yarn_magnitude(config, factor)
    slowing = slowing.clamp(0, 1)
    return frequencies / factor * slowing + frequencies * (1 - slowing), magnitude


def _yarn_magnitude(config: RopeConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
