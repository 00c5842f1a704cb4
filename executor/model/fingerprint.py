"""Tells one fine-tune from another by a sample of each tensor, since the files can be huge."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from executor.errors import ConfigError
from stepring._shared.weight_files import DamagedIndexError, weight_files

SAMPLE_BYTES = 4096
MAX_HEADER_BYTES = 100 << 20  # safetensors' own limit


def fingerprint(folder: Path) -> str:
    """The same however the tensors are dealt to files, and whatever metadata those have."""
    try:
        stats = [(path, path.stat()) for path in _weight_files(folder)]
        samples = [each for p, s in stats for each in _samples(p, s.st_size, s.st_ctime_ns)]
    except OSError as error:
        raise ConfigError(f"cannot read the model's {error.filename}: {error.strerror}") from None
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:12]


def _weight_files(folder: Path) -> list[Path]:
    """Those that a backend would load. One that is missing or damaged is left to it to explain."""
    listed: set[Path] = set()
    for index_first in (False, True):  # the backends differ if a folder has both forms
        with suppress(DamagedIndexError):
            listed.update(weight_files(folder, index_first))
    named = [path for path in listed if path.is_file()]
    return named or list(folder.glob("*.safetensors")) or list(folder.glob("*model*.bin"))


# Each worker's start asks again, and a large model has 100,000 tensors.
@lru_cache(maxsize=4096)
def _samples(path: Path, size: int, changed_at: int) -> list[bytes]:
    with path.open("rb") as file:
        try:
            places = list(_tensors(file))
        except (ValueError, LookupError, TypeError, AttributeError):
            places = [("", size * part // 256, size * (part + 1) // 256) for part in range(256)]
        samples = []
        for label, start, end in places:
            file.seek(max(start, (start + end - SAMPLE_BYTES) // 2))
            sample = file.read(min(SAMPLE_BYTES, end - start))
            samples.append(hashlib.sha256(label.encode() + sample).digest())
        return samples


def _tensors(file: BinaryIO) -> Iterator[tuple[str, int, int]]:
    """Each one's description, and where its bytes lie. The library would load torch for them."""
    length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
    for name, entry in json.loads(file.read(length)).items():
        if name != "__metadata__":
            start, end = (8 + length + offset for offset in entry["data_offsets"])
            yield f"{name!a} {entry['dtype']} {entry['shape']}", start, max(start, end)
