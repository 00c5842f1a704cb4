"""MindIE's early-stopping text: `models.TYPE.early_stopping_text`, where TYPE is a model_type."""

from executor.config.mindie.document import Section
from executor.config.sources import Sources
from executor.errors import ConfigError

KEY = "early_stopping_text"


def offer_text(sources: Sources, model: Section) -> None:
    """The model is not known yet, so any TYPE counts."""
    with sources.collecting(KEY):
        if not model.has("models"):
            return
        models = model.embedded("models")
        types = [name for name, value in models.content.items() if isinstance(value, dict)]
        sections = [each for each in map(models.section, types) if each.has(KEY) and each.raw(KEY)]
        # Not what `raw` gives: the line breaks at its ends matter.
        entries = [each.entry(KEY, KEY, each.content[KEY]) for each in sections]
        if any(each.value != entries[0].value for each in entries) and not sources.beats_files(KEY):
            names = " and ".join(each.prefix + KEY for each in sections)
            raise ConfigError(f"{names} in {model.file.path} differ; keep the one for this model")
        for entry in entries[:1]:
            sources.offer(entry)
