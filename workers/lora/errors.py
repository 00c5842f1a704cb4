"""Why an adapter is not loaded."""

from stepring.v1.lora_pb2 import LoraOutcome


class AdapterError(Exception):
    """It is no fault of the worker, which goes on as before."""

    def __init__(self, outcome: LoraOutcome.ValueType, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome
