"""For commands that tokenize, should a model's tokenizer be Python code."""

import argparse
import os
import sys


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="let a tokenizer that is the model's own code, sent by the daemon, run here",
    )


def keep_torch_out(flags: argparse.Namespace) -> None:
    """transformers would import it, though of tokenizers only a model's own code can need it."""
    if not flags.trust_remote_code:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
