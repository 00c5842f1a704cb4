"""The rank table: which servers there are, and the device of each rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from executor.config.mindie.document import COUNT, INDEX, TEXT, Section, parse
from executor.config.sources import LAYOUT, Entry, Source, Sources, read_bytes
from executor.errors import ConfigError

TURN_OFF = "to run without the table, give --rank-table ''"


@dataclass(frozen=True)
class Server:
    name: str  # its place in the file
    server_id: str
    container_ip: str | None
    ranks: tuple[int, ...]
    device_ids: tuple[int, ...]

    @property
    def host(self) -> str:
        return self.container_ip or self.server_id


@dataclass(frozen=True)
class RankTable:
    path: Path
    servers: tuple[Server, ...]  # in rank order, so the master is first

    @property
    def device_ids(self) -> tuple[int, ...]:
        return tuple(id_ for server in self.servers for id_ in server.device_ids)

    def entry(self, key: str, value: object, name: str) -> Entry:
        return Entry(key, value, f"{name} in {self.path}", Source.RANK_TABLE, translated=True)


def load(sources: Sources) -> RankTable | None:
    """Offers the table's nodes and devices. None if no table is named, or it has a problem."""
    if not (name := sources.value("rank_table")):
        return None
    path, origin = Path(name), sources.entries["rank_table"].origin
    with sources.collecting(*LAYOUT, "rank_table"):
        table = _read(parse(sources, path, read_bytes(path, origin), "MindIE's rank table"))
        nodes = len(table.servers)
        sources.notes.append(
            f"{origin} names the rank table {path}, which sets the nodes ({nodes}) and the "
            f"devices ({len(table.device_ids)})"
        )
        sources.offer(table.entry("nodes", nodes, "server_count"))
        sources.offer(table.entry("device_ids", table.device_ids, "device_id"))
        if (asked := sources.value("nodes")) not in (None, nodes):
            raise ConfigError(
                f"{sources.entries['nodes'].origin} is {asked}, but server_count in {path} is "
                f"{nodes}; {TURN_OFF}"
            )
        sources.hosts = dict(enumerate(server.host for server in table.servers))
        return table
    return None


def locate(
    sources: Sources, table: RankTable, environ: Mapping[str, str], local: Entry | None
) -> None:
    """Works out which node this is. `local` is the address that a flat map gives for it."""
    if sources.beats_files("node_rank") or len(table.servers) == 1:
        return
    clues = {name: environ.get(name, "").strip() for name in ("MIES_CONTAINER_IP", "HOST_IP")}
    clues |= {local.origin: str(local.value)} if local else {}
    clues = {name: address for name, address in clues.items() if address}
    for name, address in clues.items():
        by_host = [at for at, each in enumerate(table.servers) if each.host == address]
        by_id = [at for at, each in enumerate(table.servers) if each.server_id == address]
        found = by_id or by_host if name == "HOST_IP" else by_host or by_id
        if len(found) == 1:
            sources.offer(Entry("node_rank", found[0], name, Source.RANK_TABLE, translated=True))
            return
    if "node_rank" not in sources.entries:
        tried = " and ".join(f"{name} is {address}" for name, address in clues.items())
        sources.stranger = (
            f"cannot tell which server of {table.path} this machine is: "
            f"{tried or 'neither MIES_CONTAINER_IP nor HOST_IP is set'}. Set MIES_CONTAINER_IP to "
            f"one of {', '.join(sources.hosts.values())}, or give --node-rank; {TURN_OFF}"
        )


def _read(root: Section) -> RankTable:
    path = root.file.path
    if (status := root.get("status", TEXT)) and status.lower() != "completed":
        raise ConfigError(f"{root.origin('status')} is {status!r}; wait until it is 'completed'")
    servers = sorted(map(_server, root.sections("server_list")), key=lambda each: each.ranks)
    problems = [*_rank_problems(servers, path)]
    if (count := root.require("server_count", COUNT)) != len(servers):
        problems.append(
            f"{root.origin('server_count')} is {count}, but server_list has {len(servers)}"
        )
    hosts: dict[str, Server] = {}
    for server in servers:
        if (first := hosts.setdefault(server.host, server)) is not server:
            problems.append(
                f"{first.name} and {server.name} in {path} are both at {server.host}; each needs "
                "its own container_ip"
            )
        if len(set(server.device_ids)) < len(server.device_ids):
            problems.append(
                f"{server.name} in {path} has a device_id twice: {list(server.device_ids)}"
            )
    if problems:
        raise ConfigError(*problems)
    return RankTable(path, tuple(servers))


def _server(section: Section) -> Server:
    devices = sorted(
        (each.require("rank_id", INDEX), each.require("device_id", INDEX))
        for each in section.sections("device")
    )
    ranks, device_ids = zip(*devices, strict=True)
    server_id, container_ip = section.require("server_id", TEXT), section.get("container_ip", TEXT)
    return Server(section.prefix.rstrip("."), server_id, container_ip, ranks, device_ids)


def _rank_problems(servers: Sequence[Server], path: Path) -> list[str]:
    first = servers[0]
    if odd := next((each for each in servers if len(each.ranks) != len(first.ranks)), None):
        return [
            f"every server in {path} needs as many devices, but {first.name} has "
            f"{len(first.ranks)} and {odd.name} has {len(odd.ranks)}"
        ]
    ranks = [rank for server in servers for rank in server.ranks]
    if absent := sorted(set(range(len(ranks))) - set(ranks)):
        return [
            f"rank_id in {path} must have each of 0 to {len(ranks) - 1} once, and lacks "
            f"{', '.join(map(str, absent))}"
        ]
    return [
        f"rank_id in {path} must be consecutive on each server, but {each.name} has "
        f"{list(each.ranks)}"
        for each in servers
        if each.ranks[-1] - each.ranks[0] >= len(each.ranks)
    ][:1]
