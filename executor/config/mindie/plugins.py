"""MindIE's `plugin_params`, as far as they ask for speculation."""

from executor.config.mindie.document import COUNT, TEXTS, Section
from executor.config.settings import MAX_DRAFT_TOKENS
from executor.config.sources import Sources
from executor.errors import ConfigError

NAME = "plugin_params"
# Each plugin's method, and the parameter that gives the length of its drafts.
METHODS = {
    "mtp": ("mtp", "num_speculative_tokens"),
    "memory_decoding": ("ngram", "decoding_length"),
    "la": ("ngram", None),  # lookahead decoding, whose window and levels have no counterpart
}


def offer_speculation(sources: Sources, model: Section) -> None:
    with sources.collecting("speculate"):
        if not model.has(NAME):
            return
        params, origin = model.embedded(NAME), model.origin(NAME)
        plugins = [each for each in params.get("plugin_type", TEXTS) or () if each in METHODS]
        if len(plugins) > 1:
            raise ConfigError(f"{origin} turns on both {' and '.join(plugins)}; keep one")
        if not plugins:
            model.file.read.discard(model.key(NAME))
            return
        method, length = METHODS[plugins[0]]
        if sources.beats_files("speculate") and sources.value("speculate") != method:
            model.override(NAME, sources.entries["speculate"].origin)
        elif obstacle := _obstacle(sources, method):
            sources.notes.append(f"{plugins[0]} in {origin} has no effect {obstacle}")
        else:
            sources.offer(model.entry(NAME, "speculate", method))
            if length and (count := params.get(length, COUNT)):
                sources.offer(model.entry(NAME, "draft_tokens", min(count, MAX_DRAFT_TOKENS)))


def _obstacle(sources: Sources, method: str) -> str:
    """Speculation changes no token, so the file still serves without it."""
    if sources.value("role") in ("edge", "cloud"):
        return "on a layerwise pair"
    return "on the torch backend" if (method, sources.value("backend")) == ("mtp", "torch") else ""
