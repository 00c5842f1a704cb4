"""generation_config.json: where a text ends, and how its authors would have it sampled."""

import json
from collections.abc import MutableSequence
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from stepring.v1.executor_pb2 import SamplingDefaults
from stepring.v1.worker_pb2 import Resolve
from workers.errors import ConfigError
from workers.resolver.files import CONFIG, GENERATION, Files

EOS = "eos_token_id"
RANGES = {
    "temperature": (float, 0, 100),
    "top_k": (int, -1, 2**31 - 1),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "frequency_penalty": (float, -2, 2),
    "presence_penalty": (float, -2, 2),
    "max_new_tokens": (int, 1, 2**31 - 1),
}


def load(files: Files) -> GenerationConfig | None:
    if GENERATION not in files.contents:
        return None
    with files.explaining(GENERATION, GENERATION):
        return GenerationConfig.from_pretrained(files.folder)


def end_tokens(
    files: Files, config: PreTrainedConfig, generation: GenerationConfig | None, call: Resolve
) -> list[int]:
    ids = token_ids(generation.eos_token_id) if generation else []
    written = [json.loads(files.contents[CONFIG]), json.loads(call.hf_overrides or "{}")]
    written += [each.get("text_config") or {} for each in written]
    # A class's default is a token of some other vocabulary. transformers uses it only as a last
    # resort, and so it must not end the texts of a model that has said what does.
    if generation is None or any(EOS in each for each in written):
        for part in config, config.get_text_config():
            ids += token_ids(getattr(part, EOS, None))
    return ids


def token_ids(value: Any) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, int) for each in ids):
        raise ConfigError(f"the model's {EOS} is {value!r}, and must be an id or a list of ids")
    return [each for each in ids if 0 <= each < 2**32]


def defaults(generation: GenerationConfig | None, notes: MutableSequence[str]) -> SamplingDefaults:
    found = SamplingDefaults()
    for key, (kind, low, high) in RANGES.items():
        if (value := getattr(generation, key, None)) is None:
            continue
        if isinstance(value, int | float) and low <= value <= high:
            setattr(found, "max_tokens" if key == "max_new_tokens" else key, kind(value))
        else:
            notes.append(
                f"{key} in the model's {GENERATION} is {value!r}, which is no number from {low} "
                f"to {high}. It is not used"
            )
    if getattr(generation, "do_sample", None) is False:
        found.temperature = 0
    stops = getattr(generation, "stop_strings", None) or []
    found.stop.extend(str(each) for each in (stops if isinstance(stops, list) else [stops]) if each)
    return found
