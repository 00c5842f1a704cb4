"""Failures that a worker can explain. The daemon shows their text without a traceback."""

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
