"""The config.json of MindIE's server."""

from executor.config.mindie import keys, lora, roles
from executor.config.mindie.document import COUNT, SWITCH, Section
from executor.config.mindie.rank_table import TURN_OFF
from executor.config.sources import LAYOUT, Sources
from executor.errors import ConfigError


def read(sources: Sources, root: Section) -> keys.Keys:
    """Offers what only this kind of file has, and says where the rest is."""
    server, backend = root.section("ServerConfig"), root.section("BackendConfig")
    roles.offer_role(sources, server)
    keys.refuse_if_on(sources, server, "distDPServerEnabled", "a server for each DP group")

    deploy, schedule = backend.section("ModelDeployConfig"), backend.section("ScheduleConfig")
    model, *others = deploy.sections("ModelConfig")
    if others:
        raise _one_only(deploy, "ModelConfig", f"has {len(others) + 1} entries")
    with sources.collecting():
        if (instances := backend.get("modelInstanceNumber", COUNT)) not in (None, 1):
            raise _one_only(backend, "modelInstanceNumber", f"is {instances}")
    with sources.collecting(*LAYOUT):
        _offer_devices(sources, backend, model)
    with sources.collecting(*LAYOUT):
        _check_nodes(sources, backend)
    lora.offer_limits(sources, deploy, "maxLoras", "maxLoraRank")
    lora.offer_modules(sources, deploy, model)
    return keys.Keys(
        sizes=model,
        network=backend,
        server=server,
        model=(model, "modelWeightPath"),
        model_name=(model, "modelName"),
        instance_type=(model, "modelInstanceType"),
        max_model_len=(deploy, "maxSeqLen"),
        max_step_tokens=(schedule, "maxPrefillTokens"),
        max_step_sequences=(schedule, "maxBatchSize"),
        block_size=(schedule, "cacheBlockSize"),
        kv_gib=(model, "npuMemSize"),
        swap_gib=(model, "cpuMemSize"),
    )


def _offer_devices(sources: Sources, backend: Section, model: Section) -> None:
    if keys.devices_overridden(sources, (backend, "npuDeviceIds"), (model, "worldSize")):
        return
    listed = backend.raw("npuDeviceIds")
    # A list for each instance, though people also leave out the outer one.
    if isinstance(listed, list) and listed and all(isinstance(each, list) for each in listed):
        if len(listed) > 1:
            raise _one_only(backend, "npuDeviceIds", f"has {len(listed)} lists")
        listed = listed[0]
    elif isinstance(listed, list) and len(listed) == 1:
        listed = listed[0]
    keys.offer_devices(sources, backend, "npuDeviceIds", listed, (model, "worldSize"))


def _check_nodes(sources: Sources, backend: Section) -> None:
    name = "multiNodesInferEnabled"
    if sources.value("role") == "cloud" and not backend.get(name, SWITCH):
        name = roles.SEVERAL_NODES
        backend = backend if backend.has(name) else backend.section(roles.LAYERWISE)
    several, nodes = backend.get(name, SWITCH), sources.value("nodes")
    if several and "nodes" not in sources.entries and "rank_table" not in sources.spoiled:
        raise ConfigError(
            f"{backend.origin(name)} is true, but nothing names the nodes; give --rank-table or "
            "RANK_TABLE_FILE, or else --nodes, --node-rank and --master"
        )
    if not several and nodes and nodes > 1:
        backend.override(name, sources.entries["nodes"].origin)
        if sources.hosts:
            sources.notes.append(
                f"{backend.origin(name)} is not true, but the rank table beats it; {TURN_OFF}"
            )


def _one_only(section: Section, name: str, found: str) -> ConfigError:
    return ConfigError(
        f"{section.origin(name)} {found}, but a daemon runs one instance of one model; give each "
        "its own file and daemon"
    )
