"""The one exception that the client and the scheduler raise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import grpc

from stepring.v1 import executor_pb2 as pb

_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}


class StepringError(Exception):
    """`code` says what kind of failure it is, and `field` which input was at fault, if one was."""

    def __init__(self, code: grpc.StatusCode, message: str, field: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.field = field

    @classmethod
    def from_proto(cls, error: pb.Error) -> Self:
        return cls(_BY_NUMBER[error.code], error.message, error.field)


def not_healthy(address: str, timeout: float) -> StepringError:
    message = f"{address}: not healthy after {timeout:g} s"
    return StepringError(grpc.StatusCode.DEADLINE_EXCEEDED, message)


@contextmanager
def translated(address: str) -> Iterator[None]:
    """Turns gRPC's errors and timeouts into StepringErrors that name the daemon."""
    try:
        yield
    except grpc.RpcError as error:
        raise StepringError(error.code(), f"{address}: {error.details()}") from None
    except TimeoutError:
        raise StepringError(grpc.StatusCode.DEADLINE_EXCEEDED, f"{address}: no answer") from None
