"""Failures that a worker can explain. The daemon shows their text without a traceback."""

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Failure


class WorkerError(Exception):
    """The message names the cause and the remedy."""

    kind = Failure.KIND_UNSPECIFIED


class ConfigError(WorkerError):
    """The settings, the model or the machine must change; trying again cannot help."""

    kind = Failure.KIND_CONFIG


class OutOfMemoryError(WorkerError):
    kind = Failure.KIND_OUT_OF_MEMORY


class HaltedError(WorkerError):
    """Like a closed connection, it follows from a fault that the daemon hears of by another way."""

    kind = Failure.KIND_NETWORK


class Refusal(Exception):
    """Of one request or sequence, for the field at fault. The worker goes on."""

    def __init__(self, field: str, why: str, code: pb.Code.ValueType = pb.CODE_INVALID_ARGUMENT):
        super().__init__(f"{field}: {why}")
        self.field = field
        self.code = code

    def error(self, sequence_id: int | None = None, request: str = "step") -> pb.Error:
        subject = request if sequence_id is None else f"sequence {sequence_id}"
        return pb.Error(
            code=self.code, message=f"{subject}: {self}", sequence_id=sequence_id, field=self.field
        )
