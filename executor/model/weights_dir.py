"""Finds a model's folder under --weights-dir. Nothing that it leads to may lie outside."""

from pathlib import Path

from executor.errors import ConfigError
from stepring.identity.folder import Loader, ModelFolder

MAX_PATH = 4000


def root_of(setting: str) -> Path:
    """It blocks, and raises a ConfigError."""
    try:
        return Path(setting).expanduser().resolve(strict=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot read --weights-dir: {error}") from None


def find(root: Path, path: str, loader: Loader) -> Path:
    """Gives it with no link left in it. `root` has none. It blocks, and raises a ConfigError."""
    if not 0 < len(path) <= MAX_PATH:
        raise ConfigError(f"path: give 1 to {MAX_PATH} characters")
    try:
        folder = _inside(root, root / path)
        str(folder).encode()  # it travels as text
        if not folder.is_dir():
            raise ConfigError(f"{folder} is no folder")
        for entry in (*folder.iterdir(), *folder.glob("additional_chat_templates/*")):
            _inside(root, entry)
        # Only now, since this reads the index, which may name any path.
        for shard in ModelFolder(folder, loader).weight_files():
            _inside(root, shard)
    except (OSError, ValueError, RuntimeError) as error:  # the last is a loop of links
        raise ConfigError(f"cannot read {path!r:.220}: {error}") from None
    return folder


def _inside(root: Path, path: Path) -> Path:
    real = path.resolve()
    if not real.is_relative_to(root):
        raise ConfigError(f"{str(path)!r:.220} leads outside --weights-dir, which is {root}")
    if real.exists() and not (real.is_file() or real.is_dir()):  # a pipe's reader would hang
        raise ConfigError(f"{str(path)!r:.220} is neither a file nor a folder")
    return real
