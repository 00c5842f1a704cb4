"""Writes an identity's parts, and names those in which two differ. Pure functions."""

import hashlib
import json
from collections.abc import Mapping

# What each part is called in a message, and its value.
Parts = Mapping[str, str]

CONFIG = "the model's "
GENERATION = "the generation config's "
TOKENIZER = "the tokenizer's "
CHAT_TEMPLATE = f"{TOKENIZER}--chat-template"
WEIGHTS = "the weights' hash"
MAX_NAMED = 4
MAX_VALUE = 80


def fingerprint(parts: Parts) -> str:
    return hashlib.sha256(json.dumps(sorted(parts.items())).encode()).hexdigest()[:32]


def as_part(value: object) -> str:
    """Short enough to show, and equal only for equal values."""
    text = json.dumps(value, sort_keys=True)
    if len(text) <= MAX_VALUE:
        return text
    return f"{text[: MAX_VALUE - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def parse_json(text: str | bytes) -> object:
    """Takes 1e4, 10000.0 and 10000 for one number."""
    return json.loads(text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)


def in_order(parts: Parts) -> dict[str, str]:
    """A message's map has another order in each process, and an error should not."""
    return dict(sorted(parts.items()))


def without_weights(parts: Parts) -> dict[str, str]:
    return {key: value for key, value in parts.items() if key != WEIGHTS}


def differences(ours: Parts, us: str, theirs: Parts, them: str) -> str:
    """In the order of `ours`, with both values. Empty if there are none."""
    keys = [key for key in {**ours, **in_order(theirs)} if ours.get(key) != theirs.get(key)]
    if "protocol" in keys:
        keys = ["protocol"]
    named = (
        f"{key} is {_shown(theirs, key)} on {them} and {_shown(ours, key)} on {us}"
        for key in keys[:MAX_NAMED]
    )
    return "; ".join(named) + (", and more differs" if keys[MAX_NAMED:] else "")


def _shown(parts: Parts, key: str) -> str:
    return parts.get(key, "unset")[:MAX_VALUE]
