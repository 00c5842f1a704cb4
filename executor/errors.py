"""Errors that end a command or a stream with one message, never a traceback."""

import os
from typing import TYPE_CHECKING

from stepring._shared.transient import is_transient

if TYPE_CHECKING:
    import grpc


class Fault(Exception):
    """Something that may pass, so a service manager should try again."""

    exit_code = 1


class ConfigError(Fault):
    """Problems that a person has to fix. systemd does not restart on this exit code."""

    exit_code = os.EX_CONFIG

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


def fault_for(cause: BaseException) -> type[Fault]:
    """A file that is missing is a config error, and a disk that fails is not."""
    return Fault if is_transient(cause) else ConfigError


class StreamEnd(Exception):
    def __init__(self, code: "grpc.StatusCode", message: str = "") -> None:
        super().__init__(message)
        self.code = code
