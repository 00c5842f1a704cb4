"""config.json, with its class's defaults and the user's overrides."""

import json
from contextlib import suppress
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from stepring.v1.worker_pb2 import Resolve
from workers.errors import ConfigError
from workers.resolver.files import CONFIG, Files

# They say where and by what the file was read.
NOT_THE_MODEL = ("_name_or_path", "transformers_version")
MAX_COUNT = 2**32 - 1


def load(files: Files, call: Resolve) -> PreTrainedConfig:
    with files.explaining(CONFIG, CONFIG):
        stored, _ = PreTrainedConfig.get_config_dict(files.folder)
        is_remote = call.trust_remote_code and "AutoConfig" in stored.get("auto_map", ())
        config: PreTrainedConfig
        if is_remote or "model_type" not in stored or stored["model_type"] in CONFIG_MAPPING:
            config = AutoConfig.from_pretrained(
                files.folder, trust_remote_code=call.trust_remote_code
            )
        else:  # vLLM has classes of its own for some such models
            config = _without_class(stored)
        _override(config, json.loads(call.hf_overrides or "{}"))
        text = config.get_text_config()
        if getattr(text, "rope_parameters", None):
            with suppress(AttributeError):  # a config with no max_position_embeddings
                text.standardize_rope_params()
        if not _is_count(size := getattr(text, "vocab_size", None)):
            raise ConfigError(f"{files.given / CONFIG}: vocab_size is {json.dumps(size)}")
        length = getattr(text, "max_position_embeddings", None)
        if not (length is None or isinstance(length, int)):
            raise ConfigError(f"{files.given / CONFIG}: max_position_embeddings is {length!r}")
        return config


def flatten(config: PreTrainedConfig) -> dict[str, Any]:
    """The language model's keys are also at the top, each under all of its names."""
    whole, text = _with_aliases(config), _with_aliases(config.get_text_config())
    own = {key: whole[key] for key in ("architectures", "model_type") if whole.get(key)}
    return text | whole | {key: value for key, value in text.items() if value is not None} | own


def length_limit(config: PreTrainedConfig) -> int:
    """0 if it has none."""
    text = config.get_text_config()
    length: int = getattr(text, "max_position_embeddings", None) or 0
    # Parameters by layer type, as in Gemma 3, have no rope_type here: some layers are not scaled.
    rope = getattr(text, "rope_parameters", None)
    if length > 0 and isinstance(rope, dict) and rope.get("rope_type") in ("linear", "yarn"):
        # Those who turn these on often leave max_position_embeddings as it is.
        with suppress(TypeError, ValueError, OverflowError):  # the backend names a bad factor
            original = rope.get("original_max_position_embeddings") or length
            length = max(length, int(original * float(rope.get("factor") or 1)))
    return min(max(length, 0), MAX_COUNT)


def _without_class(stored: dict[str, Any]) -> PreTrainedConfig:
    config = PreTrainedConfig()
    for key, value in stored.items():
        is_nested = key == "text_config" and isinstance(value, dict)
        if key == "torch_dtype":
            config.dtype = stored.get("dtype") or value
        elif value is not None:
            setattr(config, key, _without_class(value) if is_nested else value)
    return config


def _override(target: PreTrainedConfig | dict[str, Any], values: Any, nested: bool = False) -> None:
    """As vLLM does: within a nested config dicts are merged, and at the top they are replaced."""
    if not isinstance(values, dict):
        raise ConfigError("--backend-options: 'hf_overrides' must be a JSON object")
    for key, value in values.items():
        old = target.get(key) if isinstance(target, dict) else getattr(target, key, None)
        if isinstance(value, dict) and (
            isinstance(old, PreTrainedConfig) or (nested and isinstance(old, dict))
        ):
            _override(old, value, nested=True)
        elif isinstance(target, dict):
            target[key] = value
        else:
            setattr(target, key, value)


def _with_aliases(config: PreTrainedConfig) -> dict[str, Any]:
    values = _of_the_model(config.to_dict())
    aliases = {alias: values[key] for alias, key in config.attribute_map.items() if key in values}
    return aliases | values | {"model_type": config.model_type}


def _of_the_model(values: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _of_the_model(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in NOT_THE_MODEL
    }


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 < value <= MAX_COUNT
