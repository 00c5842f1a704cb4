"""What a prefill and a decode instance must have in common. Ranks compare the KV layouts."""

from executor.dispatch.lane import CallError
from executor.plan import Plan
from stepring.identity.parts import Parts, differences
from stepring.v1 import executor_pb2 as pb

# Raise it with any change to peer.proto that an older release would misread.
PROTOCOL = "2"


def facts_of(plan: Plan, identity: Parts) -> dict[str, str]:
    return {"protocol": PROTOCOL, "kv_transport": plan.settings.kv_transport, **identity}


def require_same(ours: Parts, theirs: Parts) -> None:
    if found := differences(ours, "the decode side", theirs, "the prefill side"):
        raise CallError(pb.CODE_FAILED_PRECONDITION, found)
