"""MindIE's adapters, and its limits on them."""

from executor.config import lora_modules
from executor.config.mindie.document import NUMBER, TEXT, Section
from executor.config.settings import MAX_LORA_RANK, MAX_LORAS
from executor.config.sources import Sources
from executor.errors import ConfigError

MODULES = "LoraModules"


def offer_limits(sources: Sources, section: Section, slots: str, rank: str) -> None:
    """MindIE takes 0 or less for unset. A layerwise pair has no adapters to limit."""
    if sources.value("role") in ("edge", "cloud"):
        return
    for name, key, most in (slots, "max_loras", MAX_LORAS), (rank, "max_lora_rank", MAX_LORA_RANK):
        with sources.collecting(key):
            if (value := section.get(name, NUMBER) or 0) > 0:
                sources.offer(section.entry(name, key, min(value, most)))


def offer_modules(sources: Sources, deploy: Section, model: Section) -> None:
    with sources.collecting("lora_modules"):
        if not deploy.raw(MODULES):
            return
        modules = deploy.sections(MODULES)
        if sources.beats_files("lora_modules"):
            for each in modules:
                for name in "name", "path", "baseModelName":
                    each.override(name, sources.entries["lora_modules"].origin)
            return
        pairs = [_pair(each, model.get("modelName", TEXT)) for each in modules]
        try:
            folders = lora_modules.by_name(pairs)
        except ValueError as error:
            raise ConfigError(f"{deploy.origin(MODULES)}: {error}") from None
        sources.offer(deploy.entry(MODULES, "lora_modules", folders))


def _pair(module: Section, model_name: str | None) -> tuple[str, str]:
    name, path = module.require("name", TEXT), module.require("path", TEXT)
    if (base := module.get("baseModelName", TEXT)) and model_name and base != model_name:
        raise ConfigError(
            f"{module.origin('baseModelName')} is {base!r} for the adapter {name!r}, but "
            f"modelName is {model_name!r}; correct it, or take the adapter out"
        )
    return name, path
