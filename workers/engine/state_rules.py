"""What a step may not ask of a model that keeps a state for each sequence: see KvInfo.states."""

from stepring.v1 import executor_pb2 as pb
from workers.errors import Refusal

NOT_KEPT = "has a hybrid model, whose states do not outlive an epoch"
_WHY = "this hybrid model keeps a state for each sequence outside its blocks"


def check_moves(step: pb.Step) -> None:
    for field in ("swap_out", "swap_in", "copy"):
        if getattr(step, field).sources:
            why = f"{_WHY}, so they cannot be moved (see KvInfo.states)"
            raise Refusal(field, why, pb.CODE_FAILED_PRECONDITION)


def check_new(new: pb.NewSequence, live: int, states: int) -> None:
    """`live` counts it too."""
    if new.computed_tokens:
        why = f"{_WHY}, so all tokens must be computed again (see KvInfo.states)"
        raise Refusal("computed_tokens", why, pb.CODE_FAILED_PRECONDITION)
    if live > states:
        why = f"{live} is over KvInfo.states, {states}"
        raise Refusal("new_sequences", why, pb.CODE_RESOURCE_EXHAUSTED)
