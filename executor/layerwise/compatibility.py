"""What an edge and its cloud must have in common. Pure functions."""

import math

from executor.cluster.compatibility import PROTOCOL
from executor.config.settings import Settings
from executor.model.config import Model
from executor.plan import Plan
from stepring.identity.parts import Parts, differences
from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.layerwise_pb2 import Terms


def terms_of(plan: Plan, identity: Parts, kv: KvInfo) -> Terms:
    """The sides may differ in device, and in all sizes but dp."""
    spec = plan.spec
    return Terms(
        facts={
            "protocol": PROTOCOL,
            **identity,
            "first_layers": str(plan.settings.first_layers),
            "last_layers": str(plan.settings.last_layers),
            "dp": str(plan.topology.sizes["dp"]),
            "block_size": str(kv.block_size),
        },
        limits={
            "max_model_len": spec.max_model_len,
            "max_step_tokens": spec.limits.max_step_tokens,
            "max_step_sequences": spec.limits.max_step_sequences,
        },
        kv=kv,
        most_blocks=_most_blocks(plan, kv),
    )


def disagreement(edge: Terms, cloud: Terms) -> str:
    """Names what keeps the two from pairing, with both values."""
    # A map's order differs from call to call, and the message should not.
    keys = sorted({*edge.facts, *cloud.facts})
    clouds = {key: cloud.facts.get(key, "unset") for key in keys}
    return differences(clouds, "the cloud", dict(edge.facts), "the edge") or "; ".join(
        f"{key} is {amount} on the edge and only {cloud.limits.get(key, 0)} on the cloud"
        for key, amount in sorted(edge.limits.items())
        if amount > cloud.limits.get(key, 0)
    )


def shortage(promised: KvInfo, cloud: Terms) -> str:
    """Whether a cloud that has come back still has the blocks that schedulers were told of."""
    for flag, needed, found in (
        ("--kv-blocks", promised.device_blocks, cloud.most_blocks),
        ("--swap-gib", promised.host_blocks, cloud.kv.host_blocks),
    ):
        if found < needed:
            return (
                f"the edge has promised {needed} blocks, and the cloud has room for {found}; "
                f"raise its {flag}, or restart the edge"
            )
    return ""


def describe_split(settings: Settings, model: Model | None) -> dict[str, str | None] | None:
    """For `check`."""
    if not settings.is_layerwise:
        return None
    first, last = settings.first_layers, settings.last_layers
    layers = model.config.get("num_hidden_layers") if model else None
    between = f"{max(0, layers - first - last)} of {layers} " if isinstance(layers, int) else ""
    return {
        "role": settings.role,
        "cloud": settings.cloud,
        "edge_runs": f"the embedding, the first {first} and the last {last} layers, and the head",
        "cloud_runs": f"the {between}layers between",
    }


def _most_blocks(plan: Plan, kv: KvInfo) -> int:
    """Free memory differs from start to start. What the fraction holds back makes up for that."""
    spec = plan.spec
    if spec.kv_blocks or spec.kv_bytes:
        return kv.device_blocks
    fraction = spec.memory_fraction or (0.5 if spec.device == "cpu" else 0.9)
    return min(math.floor(kv.device_blocks / fraction), 2**32 - 1)
