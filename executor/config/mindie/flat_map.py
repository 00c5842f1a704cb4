"""The map of strings that MindIE's manager hands to the executor of one node."""

from executor.config.mindie import keys, lora, roles
from executor.config.mindie.document import COUNT, INDEX, INDICES, SWITCH, TEXT, TEXTS, Section
from executor.config.sources import LAYOUT, Entry, Sources
from executor.errors import ConfigError

REQUIRED = (
    "globalWorldSize",
    "globalRankIds",
    "model_instance_type",
    "world_size",
    "npu_device_ids",
    "deploy_type",
    "executor_type",
    "asyncBatchscheduler",
)
NODE_KEYS = ("globalWorldSize", "globalRankIds", "isMaster", "masterIP", "slaveIPs")


def read(sources: Sources, root: Section) -> keys.Keys:
    """Offers what only this kind of file has, and says where the rest is."""
    for name in REQUIRED:
        with sources.collecting():
            # On one node the list of ranks is there, but empty.
            if not (name in root.content if name == "globalRankIds" else root.has(name)):
                raise root.missing(name)
    keys.refuse_other_than(sources, root, "deploy_type", "INTER_PROCESS", "that way to run workers")
    roles.offer_role(sources, root)
    keys.refuse_if_on(sources, root, "distributed_enable", "a server for each DP group")

    with sources.collecting(*LAYOUT):
        if not keys.devices_overridden(sources, (root, "npu_device_ids"), (root, "world_size")):
            listed = root.raw("npu_device_ids")
            keys.offer_devices(sources, root, "npu_device_ids", listed, (root, "world_size"))
    with sources.collecting(*LAYOUT):
        if sources.hosts:
            for name in NODE_KEYS:
                root.override(name, sources.entries["nodes"].origin)
        elif "rank_table" not in sources.spoiled:
            _offer_nodes(sources, root)
    lora.offer_limits(sources, root, "max_loras", "max_lora_rank")
    return keys.Keys(
        sizes=root,
        network=root,
        server=root,
        model=(root, "model_id"),
        model_name=(root, "model_name"),
        instance_type=(root, "model_instance_type"),
        max_model_len=(root, "max_seq_len"),
        max_step_tokens=(root, "max_prefill_tokens"),
        max_step_sequences=(root, "max_batch_size"),
        block_size=(root, "block_size"),
        kv_gib=(root, "npu_mem"),
        swap_gib=(root, "cpu_mem"),
    )


def local_address(root: Section) -> Entry | None:
    address = root.get("localIP", TEXT)
    return root.entry("localIP", "listen", address) if address else None


def _offer_nodes(sources: Sources, root: Section) -> None:
    is_cloud = sources.value("role") == "cloud" and root.get(roles.LAYERWISE, SWITCH)
    switch = roles.SEVERAL_NODES if is_cloud else "multiNodesInferEnabled"
    several = root.get(switch, SWITCH)
    if not (world := root.require("globalWorldSize", INDEX)):
        if several:
            raise ConfigError(
                f"{root.origin(switch)} is on, but globalWorldSize is 0, which means one node"
            )
        return
    here = root.require("world_size", COUNT)
    nodes, spare = divmod(world, here)
    if spare:
        raise ConfigError(
            f"{root.origin('globalWorldSize')} is {world}, not a multiple of world_size {here}"
        )
    if nodes == 1:
        return
    node = _node_of_ranks(root, here, world)
    sources.offer(root.entry("globalWorldSize", "nodes", nodes))
    sources.offer(root.entry("globalRankIds", "node_rank", node))
    # In a cloud's map, isMaster and masterIP speak of the edge.
    name = "layerwiseDisaggregatedMultiNodesMaster" if is_cloud else "isMaster"
    if root.get(name, SWITCH) not in (None, node == 0):
        raise ConfigError(
            f"{root.origin(name)} is {root.raw(name)!r}, but the master is the node with rank 0, "
            f"and globalRankIds starts at {node * here}"
        )
    find_hosts = _cloud_hosts if is_cloud else _hosts
    sources.hosts = find_hosts(sources, root, node, nodes)
    sources.notes.append(
        f"{root.file.path} is node {node}'s; the other nodes take their devices from their own maps"
    )


def _cloud_hosts(sources: Sources, root: Section, node: int, nodes: int) -> dict[int, str]:
    name, hosts = roles.cloud_hosts(root)
    if len(hosts) != nodes and (hosts or not sources.beats_files("master" if node else "listen")):
        raise ConfigError(f"{root.origin(name)} has {len(hosts)}, but the cloud has {nodes} nodes")
    return dict(enumerate(hosts))


def _hosts(sources: Sources, root: Section, node: int, nodes: int) -> dict[int, str]:
    if (slaves := root.get("slaveIPs", TEXTS)) and len(slaves) != nodes - 1:
        raise ConfigError(
            f"{root.origin('slaveIPs')} has {len(slaves)}, but globalWorldSize and world_size "
            f"make {nodes} nodes, the master among them"
        )
    master, local = root.get("masterIP", TEXT), root.get("localIP", TEXT)
    if master and local and node == 0 and master != local:
        raise ConfigError(
            f"{root.origin('localIP')} is {local}, but this is the master, at masterIP {master}"
        )
    if not (master or (node == 0 and local) or sources.beats_files("master" if node else "listen")):
        raise root.missing("masterIP")
    # slaveIPs is in the order of the rank table's text, which need not be that of the ranks.
    return {at: host for at, host in ((0, master), (node, local)) if host}


def _node_of_ranks(root: Section, here: int, world: int) -> int:
    ranks = sorted(root.require("globalRankIds", INDICES))
    first = min(ranks, default=0) // here * here
    if len(ranks) != here or ranks != list(range(first, first + here)) or first >= world:
        raise ConfigError(
            f"{root.origin('globalRankIds')} is {ranks}, but a node has world_size ({here}) "
            f"consecutive ranks, from a multiple of that, and below globalWorldSize ({world})"
        )
    return first // here
