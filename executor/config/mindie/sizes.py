"""MindIE's files state the devices, and the parallel sizes follow from those."""

from dataclasses import replace

from executor.config.mindie.rank_table import RankTable
from executor.config.sources import LAYOUT, Entry, Source, Sources
from executor.errors import ConfigError

FACTORS = ("dp", "pp", "cp", "tp")


def fit(sources: Sources, table: RankTable | None) -> None:
    """Fills in tp if it is unset, and otherwise holds the sizes against the devices."""
    values = {key: sources.value(key) for key in LAYOUT}
    if sources.spoiled & {*LAYOUT, "rank_table"}:
        return
    nodes, dp, pp, cp, tp = (values[key] or 1 for key in ("nodes", *FACTORS))
    others = f"dp {dp} x pp {pp} x cp {cp}" if pp > 1 else f"dp {dp} x cp {cp}"
    if table:
        world, origin = len(table.device_ids), str(table.path)
    else:
        world, origin = len(values["device_ids"]) * nodes, sources.entries["device_ids"].origin
        origin += f" on {nodes} nodes" if nodes > 1 else ""

    if not values["tp"]:
        if world % (dp * pp * cp):
            raise ConfigError(
                sources.explain(f"{others} must divide the {world} devices of {origin}")
            )
        left = f"what dp{', pp' * (pp > 1)} and cp leave of the {world} devices of {origin}"
        sources.offer(Entry("tp", world // (dp * pp * cp), left, Source.DEFAULT, translated=True))
        if nodes > 1 and not values["dp"]:
            sources.notes.append(
                f"neither tp nor dp is set, so one group spans all {nodes} nodes; with dp {nodes} "
                "each node is a group of its own"
            )
    elif (ranks := dp * pp * cp * tp) == world or (not table and sources.beats_files("device_ids")):
        return
    elif not table and nodes == 1 and ranks < world and any(map(sources.beats_files, FACTORS)):
        entry, ids = sources.entries["device_ids"], values["device_ids"][:ranks]
        sources.entries["device_ids"] = replace(entry, value=ids)
        sources.notes.append(
            f"{others} x tp {tp} takes only {list(ids)} of the {world} devices of {origin}"
        )
    else:
        raise ConfigError(
            sources.explain(
                f"{others} x tp {tp} = {ranks} must equal the {world} devices of "
                f"{origin}, as it would with {_matching(world, dp, pp, cp, tp)}"
            )
        )


def default_experts(sources: Sources) -> None:
    """MindIE splits each expert over all ranks, and lets a dense model's file say so too."""
    ep, etp, dp, cp, tp = map(sources.value, ("ep", "etp", "dp", "cp", "tp"))
    if not tp or sources.spoiled & {*LAYOUT} or sources.beats_files("etp") or ep not in (None, 1):
        return
    if etp == (dp or 1) * (cp or 1) * tp:
        sources.etp_if_experts = etp
        del sources.entries["etp"]
    if "etp" not in sources.entries:
        sources.offer(Entry("ep", 1, "MindIE's default", Source.DEFAULT))


def _matching(world: int, dp: int, pp: int, cp: int, tp: int) -> str:
    if world % (pp * cp * tp) == 0:
        return f"dp {world // (pp * cp * tp)}"
    if world % (dp * pp * cp) == 0:
        return f"tp {world // (dp * pp * cp)}"
    return f"dp 1{', pp 1' * (pp > 1)}, cp 1 and tp {world}"
