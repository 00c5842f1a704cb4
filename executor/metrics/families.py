"""Reads a node's metrics, without asking any worker. Their names are public: never change one."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import Metric, ProcessCollector

from executor.node.base import Node
from executor.node.master import Master
from stepring._shared.histogram import Histogram, Labels
from stepring.v1 import executor_pb2 as pb

_PROCESS = ProcessCollector(registry=None)


def collect(node: Node) -> list[Metric]:
    """The master has every rank's, so a slave gives only its own state."""
    status = node.status()
    metrics = [*_PROCESS.collect(), *_of_daemon(status)]
    if isinstance(node, Master):
        metrics += [*_of_groups(status), *_of_ranks(node, status), *_of_faults(node)]
        if status.HasField("info"):
            metrics += [*_of_model(status.info), *_of_weights(status), *_of_transfers(status)]
    return metrics


def _of_daemon(status: pb.Status) -> Iterator[Metric]:
    yield _gauge("build_info", "The daemon's version.", [({"version": status.version}, 1)])
    yield _gauge(
        "state",
        "1 for the state that the daemon is in.",
        (({"state": _word(n, "STATE_")}, status.state == v) for n, v in pb.State.items() if v),
    )


def _of_model(info: pb.Info) -> Iterator[Metric]:
    labels = {
        "model": info.model.name,
        "backend": info.backend,
        "device": info.device,
        "dtype": info.model.dtype,
        "role": _word(pb.Role.Name(info.role), "ROLE_"),
    }
    yield _gauge("model_info", "What the daemon runs.", [(labels, 1)])
    tiers = [({"tier": "device"}, info.kv.device_blocks), ({"tier": "host"}, info.kv.host_blocks)]
    yield _gauge("kv_capacity_blocks", "KV blocks of each DP group.", tiers)
    yield _gauge(
        "kv_capacity_tokens",
        "Tokens that fit in each DP group's KV blocks.",
        ((tier, blocks * info.kv.block_size) for tier, blocks in tiers),
    )
    yield _gauge("lora_adapters", "LoRA adapters that are loaded.", [({}, len(info.adapters))])


def _of_weights(status: pb.Status) -> Iterator[Metric]:
    counts = {"ok": status.info.model.weights_updates, "failed": status.weights.failures}
    yield _counter(
        "weights_updates",
        "Updates of the weights.",
        (({"outcome": outcome}, count) for outcome, count in counts.items()),
    )


def _of_transfers(status: pb.Status) -> Iterator[Metric]:
    totals, states = status.kv_transfer, Counter(link.state for link in status.links)
    yield _counter(
        "kv_pulls",
        "Pulls of KV from prefill instances.",
        [({"outcome": "ok"}, totals.pulls_ok), ({"outcome": "failed"}, totals.pulls_failed)],
    )
    yield _counter("kv_pulled_bytes", "Bytes of the pulls that succeeded.", [({}, totals.bytes)])
    yield _gauge(
        "kv_links",
        "Links to prefill instances that are in this state.",
        (({"state": _word(n, "LINK_STATE_")}, states[v]) for n, v in pb.LinkState.items() if v),
    )


def _of_groups(status: pb.Status) -> Iterator[Metric]:
    groups = [({"dp_group": group.dp_group}, group) for group in status.groups]
    yield _counter("steps", "Steps answered with a result.", ((k, g.steps) for k, g in groups))
    yield _counter(
        "computed_tokens",
        "Tokens that went through the model, prompts included.",
        ((k, g.computed_tokens) for k, g in groups),
    )
    yield _counter(
        "sampled_tokens", "Tokens generated.", ((k, g.sampled_tokens) for k, g in groups)
    )
    yield _counter(
        "drafted_tokens", "Draft tokens verified.", ((k, g.drafted_tokens) for k, g in groups)
    )
    yield _counter(
        "accepted_tokens", "Draft tokens accepted.", ((k, g.accepted_tokens) for k, g in groups)
    )
    yield _counter(
        "non_finite_sequences",
        "Sequences that failed because their numbers were not finite.",
        ((k, g.non_finite_sequences) for k, g in groups),
    )
    yield _gauge(
        "requests_in_flight",
        "Steps and cleanups that are queued or running.",
        ((k, g.requests_in_flight) for k, g in groups),
    )
    yield _gauge(
        "group_ready",
        "1 if the DP group takes steps.",
        ((k, g.state == pb.STATE_READY) for k, g in groups),
    )
    yield _gauge(
        "group_crash_loop",
        "1 if the DP group's recoveries keep failing, while others serve.",
        ((k, g.crash_loop) for k, g in groups),
    )
    yield _counter(
        "reclaimed_tokens",
        "Tokens of KV that the scheduler got back after a fault or a pause.",
        ((k, g.reclaimed_tokens) for k, g in groups),
    )
    yield _gauge(
        "scheduler_connected",
        "1 if a scheduler holds the DP group's lease.",
        ((k, bool(g.scheduler)) for k, g in groups),
    )


def _of_ranks(master: Master, status: pb.Status) -> Iterator[Metric]:
    workers = {worker.rank: worker for worker in status.workers}
    ranks = [
        (
            {"rank": rank_info.rank, "node": rank_info.node, "dp_group": rank_info.dp_group},
            mesh,
            rank_info.rank,
        )
        for mesh in master.meshes
        for rank_info in mesh.rank_infos
    ]
    times = [(k, mesh.batcher.times[rank]) for k, mesh, rank in ranks]
    yield _histogram(
        "step_duration_seconds",
        "Time that a step took on a rank.",
        ((k, t.steps) for k, t in times),
    )
    yield _histogram(
        "step_wait_seconds",
        "Time that a rank waited before a step, since the request before it.",
        ((k, t.waits) for k, t in times),
    )
    yield _gauge(
        "ring_depth",
        "Calls sent on a lane's ring that the rank has not answered.",
        (
            (k | {"lane": lane}, depth)
            for k, mesh, rank in ranks
            for lane, depth in mesh.ring_depths(rank).items()
        ),
    )
    known = [(k, workers.get(rank, pb.WorkerStatus())) for k, _, rank in ranks]
    yield _gauge(
        "worker_ready",
        "1 if the rank's worker is alive and in its group.",
        ((k, w.state == pb.WORKER_STATE_READY) for k, w in known),
    )
    yield _counter(
        "worker_restarts", "Times that a worker was replaced.", ((k, w.restarts) for k, w in known)
    )
    yield _counter(
        "worker_lost_log_lines",
        "Lines of a worker's output that were dropped or cut short.",
        ((k, w.log_lines_lost) for k, w in known),
    )


def _of_faults(master: Master) -> Iterator[Metric]:
    groups = [({"dp_group": group.number}, group.mesh) for group in master.groups]
    yield _counter(
        "faults", "Faults that ended the DP group's epoch.", ((k, m.fault_count) for k, m in groups)
    )
    yield _counter(
        "kv_losses", "Faults that cost the DP group its KV.", ((k, m.kv_losses) for k, m in groups)
    )
    yield _histogram(
        "recovery_duration_seconds",
        "Time from a fault until the DP group took steps again.",
        ((k, m.recovery_times) for k, m in groups),
    )


def _gauge(name: str, text: str, values: Iterable[tuple[Labels, float]]) -> Metric:
    return _metric(name, text, "gauge", (("", labels, value) for labels, value in values))


def _counter(name: str, text: str, values: Iterable[tuple[Labels, float]]) -> Metric:
    return _metric(name, text, "counter", (("_total", labels, value) for labels, value in values))


def _histogram(name: str, text: str, values: Iterable[tuple[Labels, Histogram]]) -> Metric:
    samples = (each for labels, histogram in values for each in histogram.samples(labels))
    return _metric(name, text, "histogram", samples)


def _metric(
    name: str, text: str, kind: str, samples: Iterable[tuple[str, Labels, float]]
) -> Metric:
    metric = Metric(f"stepring_{name}", text, kind)
    for suffix, labels, value in samples:
        metric.add_sample(metric.name + suffix, {k: str(v) for k, v in labels.items()}, value)
    return metric


def _word(name: str, prefix: str) -> str:
    return name.removeprefix(prefix).lower()
