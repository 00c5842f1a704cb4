"""What a prefill and a decode instance must have in common. Ranks compare the KV layouts."""

from collections.abc import Mapping

from executor.cluster.compatibility import WEIGHTS, differences, model_facts
from executor.dispatch.lane import CallError
from executor.plan import Plan
from stepring.v1 import executor_pb2 as pb

# Raise it with any change to peer.proto that an older release would misread.
PROTOCOL = "1"
# vLLM's options that change what the same weights put into the cache.
OPTIONS = ("quantization", "kv_cache_dtype", "calculate_kv_scales", "hf_overrides")


def facts_of(plan: Plan, weights: str) -> dict[str, str]:
    options = plan.settings.backend_options
    return {
        "protocol": PROTOCOL,
        "dtype": plan.spec.dtype,
        "kv_transport": plan.settings.kv_transport,
        **model_facts(plan),
        WEIGHTS: weights,
        **{f"backend_options.{key}": str(options[key]) for key in OPTIONS if key in options},
    }


def require_same(ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    if found := differences(ours, "the decode side", dict(theirs), "the prefill side"):
        raise CallError(pb.CODE_FAILED_PRECONDITION, found)
