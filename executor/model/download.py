"""Downloads a model's files. A process of its own, because a thread could not be stopped.

Progress goes to stderr. The one line on stdout is the folder, or else what went wrong.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm.auto import tqdm

from stepring._shared.die_with_parent import die_with

TEMPLATE_DIR = "additional_chat_templates"
# Subfolders hold other formats, and Mistral's `consolidated` files repeat the weights.
IGNORED = ["*/*", "consolidated*"]
# The same, but for that one folder. A glob can say "not" of only one character.
IGNORED_BUT_TEMPLATES = [
    *(f"{TEMPLATE_DIR[:i]}[!{letter}]*/*" for i, letter in enumerate(TEMPLATE_DIR)),
    *(f"{TEMPLATE_DIR[:i]}/*" for i in range(len(TEMPLATE_DIR))),
    f"{TEMPLATE_DIR}[!/]*/*",
    "consolidated*",
]
# What a model that has a tokenizer.json can seldom do without.
ESSENTIAL = ("*.json", "*.jinja", "*.py", "*.safetensors")
REFUSALS = (401, 403, 404)


class Progress(tqdm):  # type: ignore[type-arg]
    """Plain lines instead of bars. The hub makes several bars; one line a second covers them."""

    reported_at = 0.0

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = False
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        total = self.total or 0
        if self.unit == "B" and total > 1e7 and time.time() > Progress.reported_at + 1:
            Progress.reported_at = time.time()
            print(f"downloaded {self.n / 1e6:.0f} of {total / 1e6:.0f} MB", file=sys.stderr)


def main(parent_pid: str, model: str, revision: str, *patterns: str) -> int:
    die_with(int(parent_pid))
    try:
        print(download(model, revision, list(patterns)))
    except Exception as error:
        code, why = explain(error)
        print(f"model {model!r} is not a folder here, and {why}")
        return code
    return 0


def download(model: str, revision: str, patterns: list[str]) -> str:
    try:
        return snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=IGNORED_BUT_TEMPLATES,
            tqdm_class=Progress,
        )
    except errors.LocalEntryNotFoundError:
        # The hub is out of reach, and the cache has only some of the files.
        with suppress(errors.LocalEntryNotFoundError):
            folder = snapshot_download(
                model,
                revision=revision,
                allow_patterns=[each for each in patterns if each in ESSENTIAL],
                ignore_patterns=IGNORED,
                local_files_only=True,
            )
            if Path(folder, "tokenizer.json").exists():
                return folder
        raise


def explain(error: Exception) -> tuple[int, str]:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.RevisionNotFoundError):
        return os.EX_CONFIG, "the hub has no such revision of it; check --revision"
    refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in REFUSALS
    if refused or isinstance(cause, errors.HFValidationError):
        remedy = "check --model and any --revision, or set HF_TOKEN if gated"
        return os.EX_CONFIG, f"the hub does not offer it; {remedy}"
    detail = " ".join(str(cause or error).split())
    return 1, f"it could not be downloaded: {detail}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
