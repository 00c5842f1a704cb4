"""Makes sure that the daemon runs the model that vLLM was given, and will answer for."""

import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from vllm.config import VllmConfig

from stepring.identity.folder import Loader, ModelFolder
from stepring.identity.parts import CONFIG, WEIGHTS, differences, in_order
from stepring.v1 import executor_pb2 as pb


def other_model(config: VllmConfig, info: pb.Info, meant: str | None) -> list[str]:
    """Why the daemon's model is not known to be vLLM's. `meant` is the user's word that it is."""
    model, theirs = config.model_config, info.model
    if meant is not None:
        why = f"stepring.daemon_model is {meant}, but the daemon runs {theirs.name}"
        return [] if meant == theirs.name else [why]

    ours = _parts_on_disk(config, info) if theirs.identity_parts else {}
    # The rest is the daemon's to set, or in files that vLLM has not downloaded.
    shared = {k: v for k, v in theirs.identity_parts.items() if k in ours or _is_config(k, ours)}
    why = differences(in_order(ours), "vLLM's side", shared, "the daemon")
    if not why and WEIGHTS not in ours and not _has_the_name(config, theirs.name):
        why = "there are no weights here to compare"
    if not why:
        return []
    return [
        f"vLLM was given {model.model}, but the daemon runs {theirs.name}: {why}. If that is "
        f"""meant, add --additional-config '{{"stepring": {{"daemon_model": "{theirs.name}"}}}}'"""
    ]


def _parts_on_disk(config: VllmConfig, info: pb.Info) -> dict[str, str]:
    model = config.model_config
    if not (path := _folder_of(model.model, model.revision)):
        return {}
    options = {"load_format": config.load_config.load_format}
    folder = ModelFolder(path, Loader.of(info.backend, options))
    parts = folder.config_keys() | folder.processor_parts()
    parts |= folder.text_parts() if model.tokenizer == model.model else {}
    if info.model.weights_updates:  # the operator has put these in place of the folder's
        return parts | {WEIGHTS: info.model.identity_parts[WEIGHTS]}
    if (files := folder.weight_files()) and all(map(Path.is_file, files)):
        if folder.stamp() == info.files_stamp:  # the very files that the daemon has hashed
            return parts | {WEIGHTS: info.model.identity_parts[WEIGHTS]}
        return parts | folder.weight_parts(threading.Event())
    return parts


def _is_config(key: str, ours: dict[str, str]) -> bool:
    """A key of config.json, and not the hash of a file beside it."""
    return bool(ours) and key.startswith(CONFIG) and not key.endswith((".json", ".py"))


def _folder_of(model: str, revision: str | None) -> Path | None:
    if Path(model).is_dir():
        return Path(model)
    with suppress(ValueError):  # it is no hub id either
        if isinstance(cached := try_to_load_from_cache(model, "config.json", None, revision), str):
            return Path(cached).parent
    return None


def _has_the_name(config: VllmConfig, name: str) -> bool:
    model = config.model_config
    is_same_folder = Path(name).resolve() == Path(model.model).resolve()
    return is_same_folder or name in (model.model, model.served_model_name)
