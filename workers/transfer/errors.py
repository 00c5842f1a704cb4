"""The one exception that ends a pull, and nothing else."""

from stepring.v1.executor_pb2 import Code


class TransferError(Exception):
    def __init__(self, code: Code.ValueType, message: str) -> None:
        super().__init__(message)
        self.code = code
