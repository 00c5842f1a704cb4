"""Puts the parts in order: the rank table, the file, this node's place, and the sizes."""

from collections.abc import Mapping
from pathlib import Path

from executor.draft import LAYOUT, Draft
from executor.errors import ConfigError
from executor.mindie import config_json, flat_map, keys, network, rank_table, roles, sizes
from executor.mindie.document import Section, parse

CONFIG_JSON = "MindIE's config.json"
FLAT_MAP = "MindIE's flat map"


def open_json(draft: Draft, path: Path, data: bytes) -> Section:
    root = parse(draft, path, data, "JSON")
    if "BackendConfig" in root.content or "ServerConfig" in root.content:
        root.file.kind = CONFIG_JSON
    elif "server_list" in root.content:
        raise ConfigError(f"{path} is a rank table; give it with --rank-table")
    elif any(name in root.content for name in (*flat_map.REQUIRED, "model_id")):
        root.file.kind = FLAT_MAP
    else:
        raise ConfigError(
            f"{path} is JSON, but neither {CONFIG_JSON}, which has BackendConfig, nor its flat "
            "map, which has npu_device_ids. stepring's own file is TOML, and a model's folder is "
            "given with --model"
        )
    return root


def translate(draft: Draft, root: Section | None, environ: Mapping[str, str]) -> None:
    """Offers what a MindIE file and a rank table say. Either may be absent."""
    table = rank_table.load(draft)
    flat = root is not None and root.file.kind == FLAT_MAP
    section = None
    if root:
        found = (flat_map if flat else config_json).read(draft, root)
        keys.offer_all(draft, found, environ)
        roles.offer_timeouts(draft, found.sizes)
        section = found.network
    elif not table:
        return

    if has_peers := (draft.value("nodes") or 1) > 1 and "nodes" not in draft.spoiled:
        with draft.collecting("listen", "master"):
            if table:
                local = flat_map.local_address(root) if root and flat else None
                rank_table.locate(draft, table, environ, local)
                network.offer_addresses(draft, section, str(table.path))
            elif root and draft.hosts:
                network.offer_addresses(draft, section, str(root.file.path))
    if root and roles.is_layerwise(draft):
        roles.offer_pair(draft, found.server, found.network, found.sizes)
        has_peers = True
    if section and has_peers:
        with draft.collecting(*network.TLS):
            network.offer_tls(draft, section, environ)
    with draft.collecting(*LAYOUT):
        sizes.fit(draft, table)
    if root:
        sizes.default_experts(draft)
