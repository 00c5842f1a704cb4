"""adapter_config.json. Each option has its meaning in peft, has no effect here, or is refused."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import regex
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stepring.v1.lora_pb2 import LORA_OUTCOME_DAMAGED, LORA_OUTCOME_UNSUPPORTED
from workers.lora.errors import AdapterError

MAX_BYTES = 1 << 20
PATTERN_SECONDS = 10.0  # of all the process's threads together

# They say where the adapter came from or how it was trained, or refine a refused option.
WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    "ensure_weight_tying",
}
# Any other option is accepted only while it is off: null, false or empty.
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    # The others, such as "pissa", also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}

Rank = Annotated[int, Field(ge=1)]
Value = TypeVar("Value")


class PeftConfig(BaseModel):
    """The defaults are peft's. A module is named as in "model.layers.0.self_attn.q_proj"."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: list[str] | str
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None

    def rank(self, module: str) -> int:
        return _by_pattern("rank_pattern", self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern("alpha_pattern", self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def selects(self, module: str) -> bool:
        targets = self.target_modules
        if _names("exclude_modules", self.exclude_modules or [], module):
            return False
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or _names("target_modules", targets, module)
        return module in targets or (
            _names("target_modules", targets, module) and self._in_chosen_layer(module)
        )

    def _in_chosen_layer(self, module: str) -> bool:
        if self.layers_to_transform is None or self.layers_to_transform == []:
            return True
        for stack in _listed(self.layers_pattern or "[^.]*"):
            if found := _match("layers_pattern", rf"(?:.*?\.)??{stack}\.(?P<at>\d+)\..*", module):
                return int(found["at"] or -1) in _listed(self.layers_to_transform)
        return False


def read_options(path: Path) -> PeftConfig:
    if path.stat().st_size > MAX_BYTES:
        raise AdapterError(LORA_OUTCOME_DAMAGED, f"{path} is over 1 MiB, too large for a config")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise AdapterError(LORA_OUTCOME_DAMAGED, f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise AdapterError(LORA_OUTCOME_DAMAGED, f"{path} holds no JSON object")
    if refused := list(_refused(config)):
        raise AdapterError(
            LORA_OUTCOME_UNSUPPORTED,
            f"{path} sets {'; and '.join(refused)}. If the adapter needs that, merge it into the "
            "model with peft, and serve the result",
        )
    try:
        return PeftConfig.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise AdapterError(
            LORA_OUTCOME_DAMAGED, f"{path}: {first['loc'][0]}: {first['msg']}"
        ) from None


def _refused(config: dict[str, Any]) -> Iterator[str]:
    for name, value in config.items():
        if name in PeftConfig.model_fields or name in WITHOUT_EFFECT:
            continue
        allowed = _ALLOWED_VALUES.get(name, ())
        if value not in (allowed or (None, False, "", [], {})):
            instead = " or ".join(map(json.dumps, allowed)) or "off"
            yield f"{name} to {json.dumps(value):.60}, which can only be {instead}"


def _names(option: str, chosen: list[str] | str, module: str) -> bool:
    """One string is a pattern for the whole name, and a list has its endings."""
    if isinstance(chosen, str):
        return bool(_match(option, chosen, module))
    return f".{module}".endswith(tuple(f".{ending}" for ending in chosen))


def _by_pattern(option: str, values: Mapping[str, Value] | None, module: str, rest: Value) -> Value:
    for pattern, value in (values or {}).items():
        if _match(option, rf"(.*\.)?({pattern})", module):
            return value
    return rest


def _match(option: str, pattern: str, module: str) -> Any:
    # `re` has no timeout, and would keep the interpreter from the steps for as long as it took.
    try:
        return regex.fullmatch(pattern, module, timeout=PATTERN_SECONDS)
    except (regex.error, TimeoutError) as error:
        message = f"adapter_config.json: {option} is no usable regular expression: {error}"
        raise AdapterError(LORA_OUTCOME_DAMAGED, message) from None


def _listed(value: list[Value] | Value) -> list[Value]:
    return value if isinstance(value, list) else [value]
