"""A model's folder without its tensors: what vLLM reads to build its config.

A replacement builds it from this copy, since the folder may have changed or gone.
"""

import io
import json
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stepring._shared.kept_names import WEIGHTS
from workers.kept.checkpoint import Forms
from workers.store import Store

_NAME = f"{WEIGHTS}outline"
_NOT_READ = ("tokenizer.json", "vocab.json", ".index.json")
_FOR_A_PROCESSOR = ("*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken")
_LENGTH = struct.Struct("<Q")


class Outline:
    def __init__(self, archive: bytes) -> None:
        self._bytes = archive
        self._archive = zipfile.ZipFile(io.BytesIO(archive))
        self.model_dir = self._archive.comment.decode(errors="surrogateescape")

    @classmethod
    def of(cls, folder: Path, weight_files: list[Path], takes_images: bool = False) -> "Outline":
        """An image's processor also needs the tokenizer."""
        patterns = ("*.json", "*.py", *(_FOR_A_PROCESSOR if takes_images else ()))
        not_read = (".index.json",) if takes_images else _NOT_READ
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            archive.comment = str(folder).encode(errors="surrogateescape")
            for file in (file for pattern in patterns for file in folder.glob(pattern)):
                if file.is_file() and not file.name.endswith(not_read):
                    archive.writestr(file.name, file.read_bytes())
            for file in weight_files:  # some quantization methods look at the headers
                with file.open("rb") as stored:
                    length = stored.read(_LENGTH.size)
                    archive.writestr(file.name, length + stored.read(*_LENGTH.unpack(length)))
        return cls(data.getvalue())

    @classmethod
    def found_in(cls, store: Store) -> "Outline":
        return cls(store.read(_NAME) or b"")

    def keep_in(self, store: Store) -> None:
        store.write(_NAME, self._bytes)

    @contextmanager
    def as_folder(self, scratch_dir: str) -> Iterator[str]:
        with TemporaryDirectory(dir=scratch_dir if Path(scratch_dir).is_dir() else None) as folder:
            self._archive.extractall(folder)
            yield folder

    def forms(self) -> Forms:
        names = (name for name in self._archive.namelist() if name.endswith(".safetensors"))
        headers = (json.loads(self._archive.read(name)[_LENGTH.size :]) for name in names)
        entries = (each for header in headers for each in header.items())
        return {name: (it["dtype"], it["shape"]) for name, it in entries if name != "__metadata__"}
