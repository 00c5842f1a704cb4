"""The map of strings that MindIE's manager hands to the executor of one node."""

from executor.draft import LAYOUT, Draft, Entry
from executor.errors import ConfigError
from executor.mindie import keys
from executor.mindie.document import COUNT, INDEX, INDICES, SWITCH, TEXT, TEXTS, Section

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


def read(draft: Draft, root: Section) -> keys.Keys:
    """Offers what only this kind of file has, and says where the rest is."""
    for name in REQUIRED:
        with draft.collecting():
            # On one node the list of ranks is there, but empty.
            if not (name in root.content if name == "globalRankIds" else root.has(name)):
                raise root.missing(name)
    keys.refuse_other_than(draft, root, "deploy_type", "INTER_PROCESS", "that way to run workers")
    keys.refuse_if_on(draft, root, "layerwiseDisaggregated", keys.LAYERWISE)
    keys.refuse_if_on(draft, root, "layerwiseDisaggregatedMultiNodesInferEnabled", keys.LAYERWISE)
    keys.refuse_if_on(draft, root, "is_dmi_infer", keys.DISAGGREGATED)
    keys.refuse_other_than(draft, root, "role", "standard", keys.DISAGGREGATED)
    keys.refuse_if_on(draft, root, "distributed_enable", "a server for each DP group")

    with draft.collecting(*LAYOUT):
        if not keys.devices_overridden(draft, (root, "npu_device_ids"), (root, "world_size")):
            listed = root.raw("npu_device_ids")
            keys.offer_devices(draft, root, "npu_device_ids", listed, (root, "world_size"))
    with draft.collecting(*LAYOUT):
        if draft.hosts:
            for name in NODE_KEYS:
                root.override(name, draft.entries["nodes"].origin)
        elif "rank_table" not in draft.spoiled:
            _offer_nodes(draft, root)
    return keys.Keys(
        sizes=root,
        network=root,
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


def _offer_nodes(draft: Draft, root: Section) -> None:
    if not (world := root.require("globalWorldSize", INDEX)):
        if root.get("multiNodesInferEnabled", SWITCH):
            raise ConfigError(
                f"{root.origin('multiNodesInferEnabled')} is on, but globalWorldSize is 0, which "
                "means one node"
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
    draft.offer(root.entry("globalWorldSize", "nodes", nodes))
    draft.offer(root.entry("globalRankIds", "node_rank", node))
    if root.get("isMaster", SWITCH) not in (None, node == 0):
        raise ConfigError(
            f"{root.origin('isMaster')} is {root.raw('isMaster')!r}, but the master is the node "
            f"with rank 0, and globalRankIds starts at {node * here}"
        )
    if (slaves := root.get("slaveIPs", TEXTS)) and len(slaves) != nodes - 1:
        raise ConfigError(
            f"{root.origin('slaveIPs')} has {len(slaves)}, but globalWorldSize {world} and "
            f"world_size {here} make {nodes} nodes, the master among them"
        )
    master, local = root.get("masterIP", TEXT), root.get("localIP", TEXT)
    if master and local and node == 0 and master != local:
        raise ConfigError(
            f"{root.origin('localIP')} is {local}, but this is the master, at masterIP {master}"
        )
    if not (master or (node == 0 and local) or draft.beats_files("master" if node else "listen")):
        raise root.missing("masterIP")
    # slaveIPs is in the order of the rank table's text, which need not be that of the ranks.
    draft.hosts = {at: host for at, host in ((0, master), (node, local)) if host}
    draft.notes.append(
        f"{root.file.path} is node {node}'s; the other nodes take their devices from their own maps"
    )


def _node_of_ranks(root: Section, here: int, world: int) -> int:
    ranks = sorted(root.require("globalRankIds", INDICES))
    first = min(ranks, default=0) // here * here
    if len(ranks) != here or ranks != list(range(first, first + here)) or first >= world:
        raise ConfigError(
            f"{root.origin('globalRankIds')} is {ranks}, but a node has world_size ({here}) "
            f"consecutive ranks, from a multiple of that, and below globalWorldSize ({world})"
        )
    return first // here
