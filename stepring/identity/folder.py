"""The parts of an identity that lie in a model's folder.

Files are taken as data, and not as transformers resolves them, which differs between its versions.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from stepring.identity.parts import CONFIG, GENERATION, TOKENIZER, WEIGHTS, as_part, parse_json
from stepring.identity.weights import hash_files

# Keys that say where a file came from, how it is stored, or how it was trained.
INERT_KEYS = {
    *("transformers_version", "_name_or_path", "name_or_path", "_commit_hash", "is_local"),
    *("_from_model_config", "local_files_only", "tokenizer_file", "special_tokens_map_file"),
    *("dtype", "torch_dtype", "use_cache", "initializer_range"),
}
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "tekken.json"),
)
# transformers reads these only where there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")
# What vLLM reads beside config.json: Mistral's config, and those of quantized checkpoints.
LOADER_FILES = ("params.json", "*quant*.json")
# They say how an image becomes tokens.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

INDEX = "model.safetensors.index.json"
_MISTRAL = ("consolidated*.safetensors", "consolidated.safetensors.index.json")
_SAFETENSORS, _BIN, _PT = ("*.safetensors", INDEX), ("*.bin", ""), ("*.pt", "")
# For each of vLLM's load formats: patterns, of which it takes the first that matches, each with the
# index that narrows it. The torch backend's is here too.
FORMATS: dict[str, tuple[tuple[str, str], ...]] = {
    "torch": (("model.safetensors", ""), ("", INDEX)),
    "auto": (_MISTRAL, _SAFETENSORS, _BIN, _PT),
    "hf": (_SAFETENSORS, _BIN, _PT),
    "bitsandbytes": (_SAFETENSORS, _BIN, _PT),
    "safetensors": (_SAFETENSORS, _PT),
    "fastsafetensors": (_SAFETENSORS,),
    "instanttensor": (_SAFETENSORS,),
    "runai_streamer": (("*.safetensors", ""),),
    "mistral": (_MISTRAL,),
    "npcache": (_BIN,),
    "pt": (_PT,),
    "dummy": (),
}
# For the other formats, all that could hold weights.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors")
TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
# File systems take the time from a clock that ticks, and some keep only whole seconds.
TICK_NS, COARSE_TICK_NS = 20_000_000, 2_000_000_000

T = TypeVar("T")


class _Signature(NamedTuple):
    """Unlike the modification time, the change time cannot be set back."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    link_changed_ns: int


@dataclass(frozen=True)
class Loader:
    """How a backend is told to read a folder."""

    format: str
    runs_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # which may name files elsewhere

    @classmethod
    def of(cls, backend: str, options: Mapping[str, Any]) -> "Loader":
        if backend != "vllm":
            return cls("torch")
        extra = options.get("model_loader_extra_config")
        return cls(
            str(options.get("load_format") or "auto").lower(),
            bool(options.get("trust_remote_code")),
            extra if isinstance(extra, dict) else {},
        )


class ModelFolder:
    """Reads a file again only when its signature has changed. Its methods block."""

    def __init__(self, path: Path, loader: Loader) -> None:
        self.path = path
        self.loader = loader
        # Of JSON files, by the hash of their bytes. A tokenizer takes a while to canonicalize.
        self.content_hashes: dict[str, str] = {}
        self._known: dict[tuple[Path, object], tuple[_Signature | None, Any]] = {}

    def weight_files(self) -> list[Path]:
        """Those that the loader would read, whether or not they are there."""
        if (choices := FORMATS.get(self.loader.format)) is None:
            places = (self.path, *_paths_in(self.loader.options))
            files = (file for place in places for file in (place, *place.rglob("*")))
            return sorted({file for file in files if file.suffix in WEIGHT_SUFFIXES})
        for pattern, index in choices:
            listed = self._read(self.path / index, _listed_in) if index else None
            if not pattern or self._find(pattern):
                return listed or [f for f in self._find(pattern) if f.name not in TRAINING_STATE]
        return []

    def stamp(self) -> str:
        """Differs once a file that a worker loads has been written, replaced or touched."""
        files = [*self._find("config.json", "*.index.json"), *self._loader_files()]
        signatures = [_signature(file) for file in (*files, *self.weight_files())]
        return _hash(repr((_boot_id(), signatures)).encode())

    def config_keys(self) -> dict[str, str]:
        return self._keys_of("config.json", CONFIG)

    def config_parts(self) -> dict[str, str]:
        return self.config_keys() | self._hashes(self._loader_files(), CONFIG)

    def processor_parts(self) -> dict[str, str]:
        """Those of `config_parts` that a front end reads too."""
        return self._hashes(self._find(*PROCESSOR_FILES), CONFIG)

    def text_parts(self) -> dict[str, str]:
        """What only the daemon and its clients read."""
        files = self._find(*TOKENIZER_FILES)
        if self.path / "tokenizer.json" not in files:
            files += self._find(*VOCABULARY_FILES)
        defaults = self._keys_of("generation_config.json", GENERATION)
        return defaults | self._hashes(files, TOKENIZER)

    def weight_parts(self, cancelled: threading.Event) -> dict[str, str]:
        """A file that is missing or damaged is left to the backend to explain."""
        now = {file: _signature(file) for file in self.weight_files() if file.is_file()}
        stale = [f for f in now if self._known.get((f, hash_files), (None,))[0] != now[f]]
        _outwait_the_tick(now[file] for file in stale)
        for file, value in hash_files(stale, cancelled).items():
            self._known[file, hash_files] = now[file], value
        total = sum(self._known[file, hash_files][1] for file in now)
        return {WEIGHTS: f"{total % 2**128:032x}"}

    def _loader_files(self) -> list[Path]:
        files = self._find(*LOADER_FILES, *PROCESSOR_FILES, "*.py" if self.loader.runs_code else "")
        return [file for file in files if not file.name.endswith(".index.json")]

    def _find(self, *patterns: str) -> list[Path]:
        found = {file for pattern in patterns if pattern for file in self.path.glob(pattern)}
        # As for a loader's glob, `*` does not match the `._name` files that macOS leaves.
        return sorted(file for file in found if file.is_file() and not file.name.startswith("."))

    def _keys_of(self, name: str, prefix: str) -> dict[str, str]:
        content = self._read(self.path / name, _content) or {}
        if not isinstance(content, dict):
            return self._hashes([self.path / name], prefix)
        return {prefix + key: as_part(value) for key, value in content.items()}

    def _hashes(self, files: Iterable[Path], prefix: str) -> dict[str, str]:
        return {
            prefix + ascii(file.name)[1:-1]: self._read(file, self._hash_content) or "missing"
            for file in files
        }

    def _hash_content(self, file: Path) -> str:
        data = file.read_bytes()
        if file.suffix != ".json":
            return _hash(data)
        if (key := _hash(data)) not in self.content_hashes:
            content = _parsed(data)
            canonical = content if isinstance(content, bytes) else as_part(content).encode()
            self.content_hashes[key] = _hash(canonical)
        return self.content_hashes[key]

    def _read(self, file: Path, read: Callable[[Path], T]) -> T | None:
        """None if there is no such file."""
        if not (signature := _signature(file)):
            return None
        if self._known.get((file, read), (None,))[0] != signature:
            _outwait_the_tick([signature])
            self._known[file, read] = signature, read(file)
        value: T = self._known[file, read][1]
        return value


def _signature(file: Path) -> _Signature | None:
    try:
        it, link = file.stat(), file.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    times = it.st_mtime_ns, it.st_ctime_ns, link.st_ctime_ns
    return _Signature(it.st_dev, it.st_ino, it.st_size, *times)


def _outwait_the_tick(signatures: Iterable[_Signature | None]) -> None:
    """A second write within the tick of the first would leave the signature as it is."""
    if changed := max((each.changed_ns for each in signatures if each), default=0):
        tick = TICK_NS if changed % 10**9 else COARSE_TICK_NS
        time.sleep(min(tick, max(0, changed + tick - time.time_ns())) / 1e9)


def _content(file: Path) -> object:
    data = file.read_bytes()
    return _parsed(data) if file.suffix == ".json" else data


def _parsed(data: bytes) -> object:
    """JSON without its formatting and its inert keys. Anything else as it is."""
    with suppress(ValueError, RecursionError):
        return _without_inert_keys(parse_json(data))
    return data


def _without_inert_keys(config: object) -> object:
    if not isinstance(config, dict):
        return config
    return {
        # The language model of one with more than text has a config of its own.
        key: _without_inert_keys(value) if _is_a_models_config(value) else value
        for key, value in config.items()
        if key not in INERT_KEYS
    }


def _is_a_models_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _hash(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _listed_in(index: Path) -> list[Path]:
    content: Any = _content(index)
    try:
        return [index.parent / name for name in sorted(set(content["weight_map"].values()))]
    except (LookupError, TypeError, AttributeError):
        return []


def _paths_in(options: Mapping[str, Any]) -> Iterable[Path]:
    for value in options.values():
        if isinstance(value, dict):
            yield from _paths_in(value)
        elif isinstance(value, str) and os.path.exists(value):  # noqa: PTH110 (it never raises)
            yield Path(value)


@cache
def _boot_id() -> str:
    """Device and inode numbers mean something on one machine only."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return os.urandom(16).hex()
