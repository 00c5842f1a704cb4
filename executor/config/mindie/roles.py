"""The keys that give an instance its role: prefill or decode, or a layerwise edge or cloud."""

from executor.address import Address
from executor.config.mindie.document import NUMBER, PORT, SWITCH, TEXT, TEXTS, Section
from executor.config.mindie.network import MINDIE_PORT
from executor.config.sources import Sources
from executor.errors import ConfigError

LAYERWISE = "layerwiseDisaggregated"
SEVERAL_NODES = "layerwiseDisaggregatedMultiNodesInferEnabled"
ROLE_TYPE = "layerwiseDisaggregatedRoleType"
CLOUD_HOSTS = "layerwiseDisaggregatedSlaveIpAddress", "slaveIPs"
ROLE_TYPES = {"master": "edge", "slave": "cloud"}
ROLES = {"standard": "standard", "prefill": "prefill", "decode": "decode", "decoder": "decode"}
LEFT_OPEN = ("unknown", "flex")


def offer_role(sources: Sources, section: Section) -> None:
    """`section` is a config.json's ServerConfig, or a flat map."""
    with sources.collecting("role", "cloud"):
        split_by = _split_by(section)
        if not section.get(LAYERWISE, SWITCH):
            _offer_phase(sources, section, split_by)
        elif split_by:
            raise ConfigError(
                f"{section.origin(LAYERWISE)} and {split_by} each give the instance a role, and "
                "it can have only one; turn one off"
            )
        elif (role_type := section.require(ROLE_TYPE, TEXT).lower()) in ROLE_TYPES:
            sources.offer(section.entry(ROLE_TYPE, "role", ROLE_TYPES[role_type]))
        else:
            raise ConfigError(
                f"{section.origin(ROLE_TYPE)} is {role_type!r}; it must be 'master' for the edge "
                "or 'slave' for the cloud"
            )


def is_layerwise(sources: Sources) -> bool:
    return sources.value("role") in ROLE_TYPES.values()


def cloud_hosts(section: Section) -> tuple[str, list[str]]:
    """The key that names the cloud's nodes, and those, the master first."""
    name = next(filter(section.has, CLOUD_HOSTS), CLOUD_HOSTS[0])
    return name, section.get(name, TEXTS) or []


def offer_pair(sources: Sources, server: Section, network: Section, model: Section) -> None:
    """Where the cloud listens, and which layers it has."""
    with sources.collecting("listen", "cloud"):
        name, hosts = cloud_hosts(server)
        port = network.get("multiNodesInferPort", PORT) or MINDIE_PORT
        if hosts and sources.value("role") == "edge":
            sources.offer(server.entry(name, "cloud", str(Address(hosts[0], port))))
        elif hosts and not (sources.hosts or sources.value("node_rank")):
            sources.offer(server.entry(name, "listen", str(Address(hosts[0], port))))
    with sources.collecting("first_layers", "last_layers"):
        models = model.embedded("models")
        for name, key in ("startLayerNum", "first_layers"), ("endLayerNum", "last_layers"):
            if models.has(name):
                sources.offer(models.entry(name, key, models.raw(name)))


def offer_timeouts(sources: Sources, model: Section) -> None:
    for name, key in ("kv_trans_timeout", "kv_pull_timeout"), ("kv_link_timeout",) * 2:
        with sources.collecting(key):
            if (seconds := model.get(name, NUMBER)) is not None:
                # MindIE takes a transfer timeout that is not positive for one second.
                seconds = 1 if key == "kv_pull_timeout" and seconds <= 0 else seconds
                sources.offer(model.entry(name, key, seconds))


def _split_by(section: Section) -> str | None:
    """The key that turns prefill/decode disaggregation on."""
    mode = section.get("inferMode", TEXT) or "standard"
    if mode.lower() not in ("standard", "dmi"):
        raise ConfigError(f"{section.origin('inferMode')} is {mode!r}, not 'standard' or 'dmi'")
    if mode.lower() == "dmi":
        return "inferMode"
    return "is_dmi_infer" if section.get("is_dmi_infer", SWITCH) else None


def _offer_phase(sources: Sources, section: Section, split_by: str | None) -> None:
    role = (section.get("role", TEXT) or LEFT_OPEN[0]).lower()
    if role in ROLES:
        sources.offer(section.entry("role", "role", ROLES[role]))
    elif role not in LEFT_OPEN:
        raise ConfigError(
            f"{section.origin('role')} is {role!r}, not 'standard', 'prefill' or 'decode'"
        )
    elif split_by and not sources.beats_files("role"):
        sources.notes.append(
            f"{section.origin(split_by)} leaves the role to a later call, so this instance starts "
            "as standard; `stepring role` or --role makes it prefill or decode"
        )
