"""Downloads a model's files. A process of its own, because a thread could not be stopped.

Progress goes to stderr. The one line on stdout is the folder, or else what went wrong.
"""

import os
import sys
import time
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm.auto import tqdm

from stepring._shared.die_with_parent import die_with

# Subfolders hold other formats, and Mistral's `consolidated` files repeat the weights.
IGNORED = ["*/*", "consolidated*"]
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


def main(parent_pid: str, model: str, *patterns: str) -> int:
    die_with(int(parent_pid))
    try:
        print(
            snapshot_download(
                model, allow_patterns=list(patterns), ignore_patterns=IGNORED, tqdm_class=Progress
            )
        )
    except Exception as error:
        code, why = explain(error)
        print(f"model {model!r} is not a folder here, and {why}")
        return code
    return 0


def explain(error: Exception) -> tuple[int, str]:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in REFUSALS
    if refused or isinstance(cause, errors.HFValidationError):
        return os.EX_CONFIG, "the hub does not offer it; check --model, or set HF_TOKEN if gated"
    detail = " ".join(str(cause or error).split())
    return 1, f"it could not be downloaded: {detail}"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
