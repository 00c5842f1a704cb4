"""The client and the reference scheduler for a stepring daemon. Messages are in `stepring.v1`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepring.async_client import AsyncClient, AsyncStepStream
    from stepring.client import Client, StepStream
    from stepring.errors import StepringError
    from stepring.scheduler.request import Handover, Output
    from stepring.scheduler.scheduler import Scheduler
    from stepring.text import TextCodec
    from stepring.tls import Tls
    from stepring.v1.executor_pb2 import Grammar, Sampling

__all__ = [
    "AsyncClient",
    "AsyncStepStream",
    "Client",
    "Grammar",
    "Handover",
    "Output",
    "Sampling",
    "Scheduler",
    "StepStream",
    "StepringError",
    "TextCodec",
    "Tls",
]

# Lazy, because workers import this package and must never load gRPC.
_HOMES = {
    "AsyncClient": "async_client",
    "AsyncStepStream": "async_client",
    "Client": "client",
    "Grammar": "v1.executor_pb2",
    "Handover": "scheduler.request",
    "Output": "scheduler.request",
    "Sampling": "v1.executor_pb2",
    "Scheduler": "scheduler.scheduler",
    "StepStream": "client",
    "StepringError": "errors",
    "TextCodec": "text",
    "Tls": "tls",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepring' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stepring.{_HOMES[name]}"), name)
