"""Which safetensors files of a model's folder hold its weights."""

import json
from pathlib import Path

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class DamagedIndexError(Exception):
    """The message names the file and the remedy."""


def weight_files(folder: Path, index_first: bool = False) -> list[Path]:
    """The single file or else the index's shards, as in transformers. Empty if it has neither.

    vLLM's loader takes the index first. A shard that is listed may be missing.
    """
    single, index = folder / SINGLE, folder / INDEX
    if index.exists() and (index_first or not single.exists()):
        return _shards(index)
    return [single] if single.exists() else []


def modelslim_shards(folder: Path) -> list[Path]:
    """What the index of Ascend's quantizer lists. vLLM passes it over, and reads every file."""
    indexes = sorted(folder.glob("quant_model_weight*.safetensors.index.json"))
    return [shard for index in indexes for shard in _shards(index)]


def are_all_there(folder: Path) -> bool:
    try:
        listed = weight_files(folder, index_first=True) or modelslim_shards(folder)
        return all(map(Path.exists, listed)) and any(folder.glob("*.safetensors"))
    except (DamagedIndexError, OSError):
        return False


def _shards(index: Path) -> list[Path]:
    try:
        content = json.loads(index.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedIndexError(f"{index} is damaged ({error}). Download the model again") from None
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not (isinstance(weight_map, dict) and weight_map):
        raise DamagedIndexError(f"{index} has no weight_map. Download the model again")
    return sorted({index.parent / str(name) for name in weight_map.values()})
