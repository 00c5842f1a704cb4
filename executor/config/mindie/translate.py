"""Puts the parts in order: the rank table, the file, this node's place, and the sizes."""

from collections.abc import Mapping
from pathlib import Path

from executor.config.mindie import config_json, flat_map, keys, network, rank_table, roles, sizes
from executor.config.mindie.document import Section, parse
from executor.config.mindie.plugins import offer_speculation
from executor.config.sources import LAYOUT, Sources
from executor.errors import ConfigError

CONFIG_JSON = "MindIE's config.json"
FLAT_MAP = "MindIE's flat map"


def open_json(sources: Sources, path: Path, data: bytes) -> Section:
    root = parse(sources, path, data, "JSON")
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


def translate(sources: Sources, root: Section | None, environ: Mapping[str, str]) -> None:
    """Offers what a MindIE file and a rank table say. Either may be absent."""
    table = rank_table.load(sources)
    flat = root is not None and root.file.kind == FLAT_MAP
    section = None
    if root:
        found = (flat_map if flat else config_json).read(sources, root)
        keys.offer_all(sources, found, environ)
        roles.offer_timeouts(sources, found.sizes)
        offer_speculation(sources, found.sizes)
        section = found.network
    elif not table:
        return

    if has_peers := (sources.value("nodes") or 1) > 1 and "nodes" not in sources.spoiled:
        with sources.collecting("listen", "master"):
            if table:
                local = flat_map.local_address(root) if root and flat else None
                rank_table.locate(sources, table, environ, local)
                network.offer_addresses(sources, section, str(table.path))
            elif root and sources.hosts:
                network.offer_addresses(sources, section, str(root.file.path))
    if root and roles.is_layerwise(sources):
        roles.offer_pair(sources, found.server, found.network, found.sizes)
        has_peers = True
    if section and has_peers:
        with sources.collecting(*network.TLS):
            network.offer_tls(sources, section, environ)
    with sources.collecting(*LAYOUT):
        sizes.fit(sources, table)
    if root:
        sizes.default_experts(sources)
