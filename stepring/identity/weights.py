"""Hashes every byte of weight files, in threads.

A file's hash is the sum of its pieces' hashes, and each piece is labelled with its tensor and its
place there. So the sum over all files is the same however the tensors are dealt to them.
"""

import json
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

PIECE_BYTES = 32 << 20  # a part of the identity: another size gives other hashes
READ_BYTES = 1 << 20  # still in the core's cache when it is hashed
MAX_HEADER_BYTES = 100 << 20  # safetensors' own limit
MAX_THREADS = 8


class _Span(NamedTuple):
    label: str
    start: int
    end: int


def hash_files(paths: Sequence[Path], cancelled: threading.Event) -> dict[Path, int]:
    """Reads them front to back and in the order given, as a loader does."""

    def hash_batch(path: Path, pieces: list[_Span]) -> int:
        if cancelled.is_set():
            raise CancelledError
        buffer = memoryview(bytearray(READ_BYTES))
        with path.open("rb", buffering=0) as file:
            return sum(_hash_piece(file.fileno(), piece, buffer) for piece in pieces)

    threads = ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "hash")
    try:
        jobs = {
            path: [threads.submit(hash_batch, path, batch) for batch in _batches(path)]
            for path in paths
        }
        return {path: sum(job.result() for job in batches) for path, batches in jobs.items()}
    finally:
        threads.shutdown(cancel_futures=True)


def _hash_piece(fd: int, piece: _Span, buffer: memoryview) -> int:
    state, offset = xxhash.xxh3_128(piece.label.encode()), piece.start
    while offset < piece.end and (count := os.preadv(fd, [buffer[: piece.end - offset]], offset)):
        state.update(buffer[:count])
        offset += count
    return state.intdigest()


def _batches(path: Path) -> Iterator[list[_Span]]:
    """A large model has 100,000 tensors, too many for a job each."""
    batch, size = [], 0
    for label, start, end in _spans(path):
        for offset in range(start, max(end, start + 1), PIECE_BYTES):
            stop = min(end, offset + PIECE_BYTES)
            batch.append(_Span(f"{label} {offset - start}\n", offset, stop))
            size += stop - offset
            if size >= PIECE_BYTES:
                yield batch
                batch, size = [], 0
    yield batch


def _spans(path: Path) -> list[_Span]:
    """Its tensors. A file in another format, or a damaged one, is one span."""
    size = path.stat().st_size
    whole = [_Span(ascii(path.name), 0, size)]
    if path.suffix != ".safetensors":
        return whole
    # The library would load torch or numpy, and does not say where a tensor lies.
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header = file.read(length)
    try:
        spans = [
            _Span(
                f"{name!a} {entry['dtype']!a} {entry['shape']!a}",
                *(8 + length + int(offset) for offset in entry["data_offsets"]),
            )
            for name, entry in json.loads(header).items()
            if name != "__metadata__"
        ]
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return whole
    is_intact = all(0 <= span.start <= span.end <= size for span in spans)
    return sorted(spans, key=lambda span: span.start) if is_intact else whole
