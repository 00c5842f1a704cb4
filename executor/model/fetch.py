"""Finds a model's folder, downloading what is missing."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from executor.config.settings import Settings
from executor.errors import ConfigError, Fault, fault_for
from executor.process.child import adopt
from executor.process.launch import launch
from executor.process.log_pipe import LogPipe

# All that transformers may want for the config and the tokenizer.
CONFIG_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.spm")
CODE_FILES = ("*.py",)
WEIGHT_FILES = ("*.safetensors",)


async def fetch(
    settings: Settings, patterns: tuple[str, ...], progress: Callable[[str], object]
) -> Path:
    model, timeout = settings.model, settings.load_timeout
    if folder := _local_folder(model):
        if settings.revision:
            raise ConfigError(f"--revision is for a model on the hub, and {model} is a folder")
        return folder

    answers: list[str] = []
    output = LogPipe(
        lambda stream, line: answers.append(line) if stream == "stdout" else progress(line)
    )
    arguments = [str(os.getpid()), model, settings.revision or "main", *patterns]
    async with adopt(launch("executor.model.download", arguments), output) as child:
        try:
            ending = await asyncio.wait_for(child.ended(), timeout)
        except TimeoutError:
            raise Fault(
                f"downloading {model} took over {timeout:g} s; raise --load-timeout"
            ) from None
    if child.exit_code == 0:
        return Path(answers[-1])
    kind = ConfigError if child.exit_code == ConfigError.exit_code else Fault
    raise kind(answers[-1] if answers else f"the download of {model} {ending}")


def _local_folder(model: str) -> Path | None:
    """None if `model` can only be a hub id."""
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            return path.resolve()
        if not (path.exists() or model.startswith(("/", ".", "~"))):
            return None
    except (OSError, RuntimeError) as error:
        raise fault_for(error)(f"cannot read the model at {model}: {error}") from None
    raise ConfigError(
        f"there is no folder {model}; --model takes a hub id, or the folder that has config.json"
    )
