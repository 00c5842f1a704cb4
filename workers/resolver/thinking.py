"""Finds a reasoning model's thinking tokens in its tokenizer."""

from typing import Any

from stepring.v1.executor_pb2 import Thinking
from stepring.v1.worker_pb2 import Resolve
from workers.errors import ConfigError

KNOWN_PAIRS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
DEFAULT_TEXT = "\n\nI have used up my time to think, so I will answer now.\n{stop}\n\n"


def find_thinking(tokenizer: Any, call: Resolve, vocab_size: int) -> Thinking | None:
    """None unless the model has such tokens. Raises if it lacks those that the call names."""
    start, stop = call.thinking_start, call.thinking_stop
    if bool(start) != bool(stop):
        raise ConfigError("thinking_start and thinking_stop go together; set both or neither")
    if not start:
        start, stop = next((pair for pair in KNOWN_PAIRS if _has(tokenizer, *pair)), ("", ""))
        if not start:
            return None
    elif start == stop or not _has(tokenizer, start, stop):
        raise ConfigError(
            f"thinking_start {start!r} and thinking_stop {stop!r} must be two different "
            f"tokens of the tokenizer in {call.model_dir}, each a single one"
        )

    start_id, stop_id = tokenizer.convert_tokens_to_ids([start, stop])
    text = call.early_stopping_text or DEFAULT_TEXT.format(stop=stop)
    # Encoding finds a token in a text only if it is one of the added tokens.
    before, after = (
        tokenizer.encode(part, add_special_tokens=False) for part in text.partition(stop)[::2]
    )
    ids = [*before, stop_id, *after]
    if (highest := max(start_id, *ids)) >= vocab_size:
        raise ConfigError(
            f"thinking needs token {highest} of the model's tokenizer, but its config.json has a "
            f"vocab_size of {vocab_size}"
        )
    return Thinking(start_token_id=start_id, stop_token_id=stop_id, early_stop_token_ids=ids)


def _has(tokenizer: Any, *tokens: str) -> bool:
    """A token that it lacks comes back as the unknown one, or as None, or as an error."""
    try:
        ids = tokenizer.convert_tokens_to_ids(list(tokens))
        return bool(tokenizer.convert_ids_to_tokens(ids) == list(tokens))
    except Exception:
        return False
