"""Finds a reasoning model's thinking tokens in its tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer

from executor.config.settings import Settings
from executor.errors import ConfigError
from executor.model.config import Model, read_text
from stepring.v1.executor_pb2 import Thinking

KNOWN_PAIRS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))
DEFAULT_TEXT = "\n\nI have used up my time to think, so I will answer now.\n{stop}\n\n"


def find_thinking(settings: Settings, model: Model) -> Thinking | None:
    """None unless the model has such tokens. Raises if it lacks those that the settings name."""
    path, start, stop = (
        model.folder / "tokenizer.json",
        settings.thinking_start,
        settings.thinking_stop,
    )
    if start and stop:
        tokenizer = _parse(path, read_text(path))
        if start == stop or not _has(tokenizer, start, stop):
            raise ConfigError(
                f"thinking_start {start!r} and thinking_stop {stop!r} must be two different "
                f"tokens of {path}, each a single one"
            )
        return _describe(tokenizer, start, stop, settings, model)
    if start or stop:
        raise ConfigError("thinking_start and thinking_stop go together; set both or neither")

    content = read_text(path) if path.exists() else ""
    for start, stop in KNOWN_PAIRS:
        # A large tokenizer takes a second to parse, and most models have no use for that.
        if f'"{start}"' in content and _has(tokenizer := _parse(path, content), start, stop):
            return _describe(tokenizer, start, stop, settings, model)
    return None


def _describe(
    tokenizer: Tokenizer, start: str, stop: str, settings: Settings, model: Model
) -> Thinking:
    start_id, stop_id = tokenizer.token_to_id(start), tokenizer.token_to_id(stop)
    assert start_id is not None
    assert stop_id is not None
    text = settings.early_stopping_text or DEFAULT_TEXT.format(stop=stop)
    # Encoding finds a token in a text only if it is one of the added tokens.
    before, after = (
        tokenizer.encode(part, add_special_tokens=False).ids for part in text.partition(stop)[::2]
    )
    ids = [*before, stop_id, *after]
    if (highest := max(start_id, *ids)) >= model.vocab_size:
        raise ConfigError(
            f"thinking needs token {highest} of the model's tokenizer, but its config.json has a "
            f"vocab_size of {model.vocab_size}"
        )
    return Thinking(start_token_id=start_id, stop_token_id=stop_id, early_stop_token_ids=ids)


def _has(tokenizer: Tokenizer, *tokens: str) -> bool:
    return all(tokenizer.token_to_id(token) is not None for token in tokens)


def _parse(path: Path, content: str) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing more specific
        raise ConfigError(f"{path} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
