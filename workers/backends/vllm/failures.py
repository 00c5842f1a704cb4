"""Turns what vLLM raises at the start into one sentence."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from stepring._shared.transient import is_transient
from stepring.v1.worker_pb2 import Failure
from workers.errors import ConfigError, OutOfMemoryError, WorkerError
from workers.platform.failures import failure_kind

# How vLLM refuses an option or a model. Anything else may well not happen again.
_REFUSALS = ValueError, TypeError, LookupError, AssertionError, NotImplementedError, ImportError


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Faults of a device or the network pass unchanged, since another try may succeed."""
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        kind, text = failure_kind(error), _summary(error)
        if text.startswith("Free memory on device"):
            raise OutOfMemoryError(
                "the device has less memory free than vLLM is to take: lower --memory-fraction, "
                f"or stop what else is using it. vLLM says: {text}"
            ) from error
        if kind == Failure.KIND_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"too little memory to {action}: lower --kv-blocks, --kv-gib, --memory-fraction "
                f"or --max-step-tokens, or raise --tp. vLLM says: {text}"
            ) from error
        if kind != Failure.KIND_UNSPECIFIED:
            raise
        origin = traceback.extract_tb(error.__traceback__)[-1]
        says = f"It says: {text} (at {origin.filename}:{origin.lineno})"
        if is_transient(error) or not isinstance(error, (*_REFUSALS, FileNotFoundError)):
            raise WorkerError(f"vLLM could not {action}. {says}") from error
        raise ConfigError(
            f"vLLM cannot {action}; check --model and --backend-options. {says}"
        ) from error


def _summary(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"
    # Some go on to list hundreds of architectures or weights.
    return " ".join(text.split())[:400] or repr(error)
