"""MindIE's files state the devices, and the parallel sizes follow from those."""

from dataclasses import replace

from executor.draft import LAYOUT, Draft, Entry, Source
from executor.errors import ConfigError
from executor.mindie.rank_table import RankTable

FACTORS = ("dp", "cp", "tp")


def fit(draft: Draft, table: RankTable | None) -> None:
    """Fills in tp if it is unset, and otherwise holds the sizes against the devices."""
    values = {key: draft.value(key) for key in LAYOUT}
    if draft.spoiled & {*LAYOUT, "rank_table"}:
        return
    nodes, dp, cp, tp = (values[key] or 1 for key in ("nodes", *FACTORS))
    if table:
        world, origin = len(table.device_ids), str(table.path)
    else:
        world, origin = len(values["device_ids"]) * nodes, draft.entries["device_ids"].origin
        origin += f" on {nodes} nodes" if nodes > 1 else ""

    if not values["tp"]:
        if world % (dp * cp):
            raise ConfigError(
                draft.explain(f"dp {dp} x cp {cp} must divide the {world} devices of {origin}")
            )
        left = f"what dp and cp leave of the {world} devices of {origin}"
        draft.offer(Entry("tp", world // (dp * cp), left, Source.DEFAULT, translated=True))
        if nodes > 1 and not values["dp"]:
            draft.notes.append(
                f"neither tp nor dp is set, so one group spans all {nodes} nodes; with dp {nodes} "
                "each node is a group of its own"
            )
    elif (ranks := dp * cp * tp) == world or (not table and draft.beats_files("device_ids")):
        return
    elif not table and nodes == 1 and ranks < world and any(map(draft.beats_files, FACTORS)):
        entry, ids = draft.entries["device_ids"], values["device_ids"][:ranks]
        draft.entries["device_ids"] = replace(entry, value=ids)
        draft.notes.append(
            f"dp {dp} x cp {cp} x tp {tp} takes only {list(ids)} of the {world} devices of {origin}"
        )
    else:
        raise ConfigError(
            draft.explain(
                f"dp {dp} x cp {cp} x tp {tp} = {ranks} must equal the {world} devices of "
                f"{origin}, as it would with {_matching(world, dp, cp, tp)}"
            )
        )


def default_experts(draft: Draft) -> None:
    """MindIE splits each expert over all ranks, and lets a dense model's file say so too."""
    ep, etp, dp, cp, tp = map(draft.value, ("ep", "etp", *FACTORS))
    if not tp or draft.spoiled & {*LAYOUT} or draft.beats_files("etp") or ep not in (None, 1):
        return
    if etp == (dp or 1) * (cp or 1) * tp:
        draft.etp_if_experts = etp
        del draft.entries["etp"]
    if "etp" not in draft.entries:
        draft.offer(Entry("ep", 1, "MindIE's default", Source.DEFAULT))


def _matching(world: int, dp: int, cp: int, tp: int) -> str:
    if world % (cp * tp) == 0:
        return f"dp {world // (cp * tp)}"
    if world % (dp * cp) == 0:
        return f"tp {world // (dp * cp)}"
    return f"dp 1, cp 1 and tp {world}"
