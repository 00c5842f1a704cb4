"""The keys that mean the same in config.json and in the flat map, whatever they are called."""

from collections.abc import Mapping
from dataclasses import dataclass

from executor.config.mindie.document import COUNT, NUMBER, SWITCH, TEXT, Section
from executor.config.mindie.thinking import offer_text
from executor.config.settings import MAX_STEP_SEQUENCES
from executor.config.sources import Entry, Source, Sources
from executor.errors import ConfigError

SIZES = {name: name for name in ("tp", "dp", "pp", "cp", "sp")} | {"moe_ep": "ep", "moe_tp": "etp"}
UNSET = -1
BLOCK_SIZE = 128
MEMORY_FRACTION = 0.8

Key = tuple[Section, str]


@dataclass(frozen=True)
class Keys:
    """Where one kind of file keeps each value."""

    sizes: Section
    network: Section
    server: Section
    model: Key
    model_name: Key
    instance_type: Key
    max_model_len: Key
    max_step_tokens: Key
    max_step_sequences: Key
    block_size: Key
    kv_gib: Key
    swap_gib: Key


def offer_all(sources: Sources, keys: Keys, environ: Mapping[str, str]) -> None:
    sources.offer(_default("block_size", BLOCK_SIZE))
    for key in (
        "model",
        "model_name",
        "max_model_len",
        "max_step_tokens",
        "block_size",
        "swap_gib",
    ):
        section, name = getattr(keys, key)
        with sources.collecting(key):
            if (value := section.raw(name)) is not None:
                sources.offer(section.entry(name, key, value))
            elif key == "model" and key not in sources.entries:
                raise section.missing(name)
    with sources.collecting("max_step_sequences"):
        _offer_batch_size(sources, *keys.max_step_sequences)
    with sources.collecting("kv_gib"):
        _offer_memory(sources, *keys.kv_gib, environ)
    _offer_sizes(sources, keys.sizes)
    offer_text(sources, keys.sizes)
    refuse_other_than(sources, *keys.instance_type, "Standard", "that type of instance")


def offer_devices(
    sources: Sources, section: Section, name: str, listed: object, count: Key
) -> None:
    """`listed` is what `name` has, and `count` says how many that should be."""
    size = count[0].get(count[1], COUNT)
    if listed is None:
        if size is None:
            raise section.missing(name)
        # A huge count is refused later, and must not be built first.
        ids = tuple(range(min(size, 2**12)))
        sources.offer(count[0].entry(count[1], "device_ids", ids))
        return
    sources.offer(section.entry(name, "device_ids", listed))
    if (ids := sources.value("device_ids")) and size not in (None, len(ids)):
        raise ConfigError(
            f"{count[0].origin(count[1])} is {size}, but {name} has {len(ids)}: {list(ids)}"
        )


def devices_overridden(sources: Sources, *keys: Key) -> bool:
    if entry := sources.entries.get("device_ids"):
        for section, name in keys:
            section.override(name, entry.origin)
    return entry is not None or "rank_table" in sources.spoiled


def refuse_if_on(sources: Sources, section: Section, name: str, feature: str) -> None:
    with sources.collecting():
        if section.get(name, SWITCH):
            raise ConfigError(f"{section.origin(name)} turns on {feature}, which stepring lacks")


def refuse_other_than(
    sources: Sources, section: Section, name: str, only: str, feature: str
) -> None:
    with sources.collecting():
        if (value := section.get(name, TEXT)) and value.lower() != only.lower():
            raise ConfigError(
                f"{section.origin(name)} is {value!r}, but stepring lacks {feature}; it runs "
                f"only {only!r}"
            )


def _offer_sizes(sources: Sources, section: Section) -> None:
    for name, key in SIZES.items():
        with sources.collecting(key):
            if section.get(name, NUMBER) not in (None, UNSET):
                sources.offer(section.entry(name, key, section.raw(name)))
    sources.notes += [
        f"{key} in {section.file.path} has no effect: the size is read from {section.prefix}{name}"
        for key in section.file.keys
        if key not in section.file.read and (name := key.rpartition(".")[2].lower()) in SIZES
    ]


def _offer_batch_size(sources: Sources, section: Section, name: str) -> None:
    if size := section.get(name, COUNT):
        sources.offer(section.entry(name, "max_step_sequences", min(size, MAX_STEP_SEQUENCES)))
        if size > MAX_STEP_SEQUENCES and not sources.beats_files("max_step_sequences"):
            sources.notes.append(
                f"{section.origin(name)} is {size}; a step takes at most {MAX_STEP_SEQUENCES}"
            )


def _offer_memory(
    sources: Sources, section: Section, name: str, environ: Mapping[str, str]
) -> None:
    if section.get(name, NUMBER) not in (None, UNSET):
        sources.offer(section.entry(name, "kv_gib", section.raw(name)))
    elif share := environ.get("NPU_MEMORY_FRACTION", "").strip():
        origin = "NPU_MEMORY_FRACTION"
        sources.offer(Entry("memory_fraction", share, origin, Source.FILE, translated=True))
    else:
        sources.offer(_default("memory_fraction", MEMORY_FRACTION))


def _default(key: str, value: object) -> Entry:
    return Entry(key, value, "MindIE's default", Source.DEFAULT)
