"""The one exception that the client and the scheduler raise."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import grpc

from stepring.v1 import executor_pb2 as pb

_CANNOT_CONNECT = r"failed to connect to all addresses; last error: \w+: (?:\w+:\S+: )?(.*)"
_TURNED_AWAY = r"(?i)handshake|ssl|tls|verification|socket closed|reset by peer|end of tcp"
_BY_NUMBER = {code.value[0]: code for code in grpc.StatusCode}


class StepringError(Exception):
    """`code` says what kind of failure it is, and `field` which input was at fault, if one was."""

    def __init__(self, code: grpc.StatusCode, message: str, field: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.field = field

    def __reduce__(self) -> tuple[type[Self], tuple[grpc.StatusCode, str, str]]:
        return type(self), (self.code, str(self), self.field)

    @classmethod
    def from_proto(cls, error: pb.Error) -> Self:
        return cls(_BY_NUMBER[error.code], error.message, error.field)


def not_healthy(address: str, timeout: float) -> StepringError:
    message = f"{address}: not healthy after {timeout:g} s"
    return StepringError(grpc.StatusCode.DEADLINE_EXCEEDED, message)


def is_linked(links: Iterable[pb.LinkStatus], peer: str, last_look: bool) -> bool:
    """Raises if the link has failed, or is not up at the last look."""
    link = next((each for each in links if each.peer == peer), None)
    if link is None:
        raise StepringError(grpc.StatusCode.NOT_FOUND, f"there is no link to {peer}")
    if link.state == pb.LINK_STATE_FAILED or (last_look and link.state != pb.LINK_STATE_LINKED):
        code = _BY_NUMBER[link.error.code or pb.CODE_DEADLINE_EXCEEDED]
        why = link.error.message or "its ranks are still connecting"
        raise StepringError(code, f"cannot link to {peer}: {why}")
    return link.state == pb.LINK_STATE_LINKED


def explain(error: grpc.RpcError) -> str:
    """gRPC's text, with what it cannot know: a server does not say why it turned a client away."""
    text = error.details() or error.code().name
    if text == "Internal error from Core":
        return "the connection was lost"
    if failed := re.match(_CANNOT_CONNECT, text):
        remedy = "Check that a daemon is listening there"
        if "Permission denied" in failed[1]:
            remedy = "This user must be in the socket's group, which for the units is `stepring`"
        elif re.search(_TURNED_AWAY, text):
            remedy = (
                "If the daemon uses mutual TLS, both ends need an unexpired certificate from the "
                "same CA, and the daemon's must name this address"
            )
        text = f"cannot connect ({failed[1].rstrip('.')}). {remedy}"
    return text


@contextmanager
def translated(address: str) -> Iterator[None]:
    """Turns gRPC's errors and timeouts into StepringErrors that name the daemon."""
    try:
        yield
    except (grpc.RpcError, TimeoutError) as error:
        raise translate(error, address) from None


def translate(error: grpc.RpcError | TimeoutError, address: str) -> StepringError:
    if isinstance(error, grpc.RpcError):
        return StepringError(error.code(), f"{address}: {explain(error)}")
    return StepringError(grpc.StatusCode.DEADLINE_EXCEEDED, f"{address}: no answer")
