"""The fingerprint that release 0.1.0 gives weights: a hash of a sample of each tensor.

It is all that a daemon of that release says of its model, so a gateway needs it of the others too
to move a stream between the two. Nothing here may change, or they would no longer match.
"""

import hashlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stepring.identity.weights import MAX_HEADER_BYTES

SAMPLE_BYTES = 4096
UNKNOWN_FORMAT_SAMPLES = 256
MALFORMED = ValueError, LookupError, TypeError, AttributeError, OverflowError


def sampled_fingerprint(folder: Path, cancelled: threading.Event) -> str:
    samples = []
    for path in _weight_files(folder):
        with path.open("rb", buffering=0) as file:
            for label, start, end in _places(file, path.stat().st_size):
                if cancelled.is_set():
                    raise CancelledError
                file.seek(max(start, (start + end - SAMPLE_BYTES) // 2))
                sample = file.read(min(SAMPLE_BYTES, end - start))
                samples.append(hashlib.sha256(label.encode() + sample).digest())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:12]


def _weight_files(folder: Path) -> list[Path]:
    names = {"model.safetensors"}
    with suppress(OSError, *MALFORMED):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        names.update(map(str, index["weight_map"].values()))
    named = [folder / name for name in names if (folder / name).is_file()]
    found = named or list(folder.glob("*.safetensors")) or list(folder.glob("*model*.bin"))
    return [path for path in found if path.is_file()]


def _places(file: BinaryIO, size: int) -> list[tuple[str, int, int]]:
    try:
        return list(_tensors(file, size))
    except MALFORMED:
        parts = UNKNOWN_FORMAT_SAMPLES
        return [("", size * at // parts, size * (at + 1) // parts) for at in range(parts)]


def _tensors(file: BinaryIO, size: int) -> Iterator[tuple[str, int, int]]:
    length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
    for name, entry in json.loads(file.read(length)).items():
        if name != "__metadata__":
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            if not 0 <= start <= end <= size:
                raise ValueError("a damaged file, which its loader will refuse")
            yield f"{name!a} {entry['dtype']} {entry['shape']}", start, end
