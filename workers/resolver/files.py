"""The folder as transformers is given it, and the causes of its failures to read it."""

import codecs
import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory

from stepring._shared.transient import is_transient
from workers.errors import ConfigError, WorkerError

TEMPLATE_DIR = "additional_chat_templates"
VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
TOKENIZER = (
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.j*",
    f"{TEMPLATE_DIR}/*.jinja",
)
CONFIG, GENERATION = "config.json", "generation_config.json"


@dataclass(frozen=True)
class Files:
    given: Path  # for messages
    folder: Path  # for transformers
    contents: dict[str, bytes]  # by path in the folder

    def named(self, *patterns: str) -> list[str]:
        return [name for name in self.contents if any(fnmatch(name, each) for each in patterns)]

    @contextmanager
    def explaining(self, what: str, *patterns: str) -> Iterator[None]:
        """transformers raises anything, and seldom says which of these files it was reading."""
        try:
            yield
        except WorkerError:
            raise
        except Exception as error:
            why = " ".join(str(error).split()) or type(error).__name__
            if isinstance(error, ArithmeticError | KeyError | TypeError):  # which say too little
                why += f", at `{traceback.extract_tb(error.__traceback__)[-1].line}`"
            message = f"transformers cannot load {what} in {self.given}: {why}"
            if is_transient(error):
                raise WorkerError(message) from None
            for name in self.named(*patterns):
                _ensure_well_formed(self.given / name, self.contents[name])
            raise ConfigError(message) from None


@contextmanager
def readable(folder: Path) -> Iterator[Files]:
    """Reads the files first, since transformers takes one that it cannot open for absent."""
    try:
        names = {path.name for path in folder.iterdir()} | {CONFIG}
        if TEMPLATE_DIR in names:
            names |= {f"{TEMPLATE_DIR}/{path.name}" for path in (folder / TEMPLATE_DIR).iterdir()}
    except OSError as error:
        raise _unreadable(error.filename, error) from None
    contents = {
        name: read(folder / name)
        for name in sorted(names)
        if any(fnmatch(name, each) for each in (CONFIG, GENERATION, *TOKENIZER))
        and not os.path.isdir(folder / name)  # noqa: PTH112 - which never raises
    }
    marked = {
        name: content.removeprefix(codecs.BOM_UTF8)
        for name, content in contents.items()
        if name.endswith(".json") and content.startswith(codecs.BOM_UTF8)
    }
    if not marked:
        yield Files(folder, folder, contents)
        return
    # Windows editors add a byte-order mark, which transformers refuses.
    with TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path.name in marked:
                Path(copy, path.name).write_bytes(marked[path.name])
            else:
                Path(copy, path.name).symlink_to(path)
        yield Files(folder, Path(copy), contents | marked)


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: object, error: OSError) -> WorkerError:
    kind = WorkerError if is_transient(error) else ConfigError
    return kind(f"cannot read the model's {path}: {error.strerror}")


def _ensure_well_formed(path: Path, content: bytes) -> None:
    try:
        text = content.decode() if path.suffix in (".json", ".jinja", ".txt") else ""
        if path.suffix == ".json" and not isinstance(json.loads(text), dict):
            raise ConfigError(f"{path} must hold a JSON object")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 ({error.reason}); save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
