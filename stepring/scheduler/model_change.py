"""Which changes of a daemon's model a scheduler follows, and which of them a request can."""

import grpc

from stepring.errors import StepringError
from stepring.identity.parts import differences, in_order, without_weights
from stepring.v1 import executor_pb2 as pb


def require_same_model(old: pb.ModelInfo, new: pb.ModelInfo) -> None:
    """Its weights may have been updated, and a restart may have undone an update."""
    if _identity(old) == _identity(new):
        return
    is_alike = without_weights(old.identity_parts) == without_weights(new.identity_parts)
    if (old.weights_updates or new.weights_updates) and is_alike:
        return
    message = f"the daemon now serves {new.name} in {new.dtype}, which is another model"
    before = in_order(old.identity_parts)
    if found := differences(before, "the one before", new.identity_parts, "this start"):
        message += f": {found}"
    raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)


def other_weights(began_on: str, served: str) -> StepringError:
    message = f"the request began on the weights {began_on}, and the daemon now serves {served}"
    return StepringError(grpc.StatusCode.FAILED_PRECONDITION, message, "weights_fingerprint")


def _identity(model: pb.ModelInfo) -> tuple[str, ...]:
    """A daemon that gives no parts has fingerprinted only its weights."""
    return model.weights_fingerprint, *(() if model.identity_parts else (model.name, model.dtype))
