"""Where nodes listen, and how they trust each other."""

from collections.abc import Mapping
from pathlib import Path

from executor.address import Address
from executor.config.mindie.document import PORT, SWITCH, TEXT, TEXTS, Section
from executor.config.sources import Entry, Source, Sources
from executor.errors import ConfigError
from stepring.channel import DEFAULT_ADDRESS

MINDIE_PORT = 1120
TLS = ("tls_cert", "tls_key", "tls_ca")
WILDCARDS = ("0.0.0.0", "::")


def offer_addresses(sources: Sources, section: Section | None, named_by: str) -> None:
    """Every node listens at its own host on one port, where the slaves also find the master."""
    port = _port(sources, section)
    node = sources.value("node_rank") or 0
    for key, at, source in ("listen", node, Source.DEFAULT), ("master", 0, Source.RANK_TABLE):
        if at in sources.hosts:
            address = str(Address(sources.hosts[at], port))
            origin = f"node {at}'s address in {named_by}"
            sources.offer(Entry(key, address, origin, source, translated=True))

    listen, master = sources.value("listen"), sources.value("master")
    if node == 0 and listen and master and not sources.stranger:
        ours, theirs = Address.parse(listen), Address.parse(master)
        if ours.port != theirs.port or ours.host not in (theirs.host, *WILDCARDS):
            sources.notes.append(
                f"this master listens on {listen}, but its slaves look for it at {master} unless "
                "they are given --master"
            )


def offer_tls(sources: Sources, section: Section, environ: Mapping[str, str]) -> None:
    switch = "interNodeTLSEnabled"
    if sources.value("insecure"):
        section.override(switch, sources.entries["insecure"].origin)
    elif all(key in sources.entries for key in TLS):
        section.override(switch, sources.entries["tls_cert"].origin)
    elif (enabled := section.get(switch, SWITCH)) is False:
        _refuse_open_port(sources, section.origin(switch))
    elif enabled or section.has("interNodeTlsCert"):
        _offer_files(sources, section, _home(section.file.path, environ))


def _port(sources: Sources, section: Section | None) -> int:
    if section:
        return section.get("multiNodesInferPort", PORT) or MINDIE_PORT
    default = Address.parse(DEFAULT_ADDRESS)
    return Address.parse(sources.value("listen") or DEFAULT_ADDRESS).port or default.port


def _refuse_open_port(sources: Sources, switch: str) -> None:
    """In MindIE the switch opens a port for nodes only. Ours also takes steps and commands."""
    used = ["listen", "master"] if sources.value("node_rank") else ["listen", "cloud"]
    exposed = [
        text for text in map(sources.value, used) if text and not Address.parse(text).is_local
    ]
    if exposed and not any(key in sources.entries for key in TLS):
        raise ConfigError(
            f"{switch} is off, so anyone who can reach {exposed[0]} could run and control the "
            "model. On a trusted network, confirm that with --insecure or STEPRING_INSECURE=1; "
            "otherwise turn it on"
        )


def _offer_files(sources: Sources, section: Section, home: Path) -> None:
    for name, key in ("interNodeTlsCert", "tls_cert"), ("interNodeTlsPk", "tls_key"):
        if key in sources.entries:
            section.override(name, sources.entries[key].origin)
        else:
            sources.offer(section.entry(name, key, str(home / section.require(name, TEXT))))
    name = "interNodeTlsCaFiles"
    if "tls_ca" in sources.entries:
        section.override(name, sources.entries["tls_ca"].origin)
    elif len(files := section.require(name, TEXTS)) == 1:
        folder = home / (section.get("interNodeTlsCaPath", TEXT) or "")
        sources.offer(section.entry(name, "tls_ca", str(folder / files[0])))
    else:
        raise ConfigError(
            f"{section.origin(name)} has {len(files)} files, but stepring reads one; put all the "
            "CA certificates in one PEM file"
        )
    if section.content.get("interNodeTlsCrlFiles"):
        sources.notes.append(
            f"{section.origin('interNodeTlsCrlFiles')} has no effect: stepring reads no revocation "
            "lists, and accepts a revoked certificate until it expires"
        )


def _home(config: Path, environ: Mapping[str, str]) -> Path:
    """Relative paths start at MindIE's installation, which keeps its config.json in conf/."""
    if installed := environ.get("MIES_INSTALL_PATH"):
        return Path(installed)
    folder = config.absolute().parent
    return folder.parent if folder.name == "conf" else folder
