"""A draft model's config, and whether it fits the model that it is to draft for."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepring.v1.worker_pb2 import Findings, Resolve, Spec
from workers.errors import ConfigError
from workers.resolver import config, tokenizer
from workers.resolver.files import readable


def check(findings: Findings) -> None:
    """Sets the spec's draft_model_config, and makes its draft_model_dir absolute."""
    spec, folder = findings.spec, Path(findings.spec.draft_model_dir)
    try:
        spec.draft_model_dir = str(folder := folder.expanduser().resolve())
        if not folder.is_dir():
            raise ConfigError("there is no such folder")
        misfits = [*(_head_misfits if spec.speculation.method == "eagle" else _misfits)(spec)]
    except (ConfigError, OSError, RuntimeError) as error:
        findings.problems.append(f"--draft-model {folder}: {error}")
        return
    where = f"--draft-model {folder} does not fit {spec.model_dir}"
    findings.problems.extend(f"{where}: {misfit}" for misfit in misfits)


def _misfits(spec: Spec) -> Iterator[str]:
    draft, limit, theirs = _read(spec, spec.draft_model_dir)
    spec.draft_model_config = json.dumps(draft, sort_keys=True, default=str)
    if "eagle" in str(draft.get("architectures")).lower():
        yield "it is an EAGLE head. Use --speculate eagle"
    yield from _differences(spec, draft, "vocab_size")
    if 0 < limit < spec.max_model_len:
        yield f"it takes only {limit} tokens. Set --max-model-len {limit}"
    ours = _read(spec, spec.model_dir)[2] if theirs else {}
    if odd := [id_ for id_ in ours.keys() & theirs.keys() if ours[id_] != theirs[id_]]:
        id_ = min(odd)
        yield f"it has another tokenizer: its token {id_} is {theirs[id_]!r}, not {ours[id_]!r}"
    if not any(Path(spec.draft_model_dir).glob("*.safetensors")):
        yield "it has no .safetensors weights"


def _head_misfits(spec: Spec) -> Iterator[str]:
    """transformers has no class for EAGLE's configs."""
    try:
        stored = dict(json.loads(Path(spec.draft_model_dir, "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"its config.json cannot be read: {error}") from None
    head = stored | (stored.get("transformer_layer_config") or {})
    spec.draft_model_config = json.dumps(head, sort_keys=True)
    head["hidden_size"] = head.get("target_hidden_size") or head.get("hidden_size")
    yield from _differences(spec, head, "hidden_size", "vocab_size")


def _differences(spec: Spec, draft: dict[str, Any], *keys: str) -> Iterator[str]:
    target = json.loads(spec.model_config)
    for key in keys:
        if draft.get(key) != target.get(key):
            yield f"its {key} is {draft.get(key)}, not {target.get(key)}"


def _read(spec: Spec, folder: str) -> tuple[dict[str, Any], int, dict[int, str]]:
    """A model's config, its length limit, and its tokens if it has a tokenizer."""
    trusted = json.loads(spec.backend_options or "{}").get("trust_remote_code") is True
    call = Resolve(model_dir=folder, name=folder, trust_remote_code=trusted)
    with readable(Path(folder)) as files:
        loaded = config.load(files, call)
        try:
            found = tokenizer.load(files, loaded, call)
        except tokenizer.NoTokenizerError:
            tokens = {}
        else:
            # Siblings of one family name their spare special tokens differently.
            added = found.added_tokens_decoder
            tokens = {id_: text for text, id_ in found.get_vocab().items() if id_ not in added}
        return config.flatten(loaded), config.length_limit(loaded), tokens
