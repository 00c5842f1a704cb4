"""Turns what vLLM raises at the start into one sentence."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from stepring._shared.transient import is_transient
from stepring.v1.worker_pb2 import Failure
from workers.errors import ConfigError, OutOfMemoryError, WorkerError
from workers.platform.failures import failure_kind

# How vLLM refuses an option or a model. Anything else may well not happen again.
REFUSALS = ValueError, TypeError, LookupError, AssertionError, NotImplementedError, ImportError
POOLING = "this is a pooling model, for embeddings or scores, and stepring only generates tokens"
_UNKNOWN = "Use another model, or set trust_remote_code in --backend-options if it brings its code"
# Some of its refusals speak of options that stepring's users do not have.
_IN_OUR_WORDS = {
    r"architectures \[(.*?)\] are not supported for now": (
        "vLLM does not know the architecture {0}. " + _UNKNOWN
    ),
    r"has model type `(.*?)` but Transformers does not recognize": (
        "neither vLLM nor transformers knows the model type {0}. " + _UNKNOWN
    ),
    r"not support `--runner generate`": POOLING,
    r"Pipeline parallelism is not supported for this model": (
        "vLLM cannot split this architecture into pipeline stages. Use --pp 1"
    ),
    r"(\S+) quantization is currently not supported in (\w+)": (
        "vLLM on {1} cannot run a model that {0} has quantized. Use another checkpoint"
    ),
    r"torch\.(\w+) is not supported for quantization method (\S+)\. .*\[.*torch\.(\w+)\]": (
        "vLLM cannot run {1} quantization in {0}. Use --dtype {2}"
    ),
}


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Faults of a device or the network pass unchanged, since another try may succeed."""
    try:
        yield
    except WorkerError:
        raise
    except Exception as error:
        kind, text = failure_kind(error), summary(error)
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
        for pattern, ours in _IN_OUR_WORDS.items():
            if found := re.search(pattern, text):
                raise ConfigError(ours.format(*found.groups())) from error
        origin = traceback.extract_tb(error.__traceback__)[-1]
        says = f"It says: {text} (at {origin.filename}:{origin.lineno})"
        if is_transient(error) or not isinstance(error, (*REFUSALS, FileNotFoundError)):
            raise WorkerError(f"vLLM could not {action}. {says}") from error
        raise ConfigError(
            f"vLLM cannot {action}; check --model and --backend-options. {says}"
        ) from error


def summary(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        text = f"{'.'.join(map(str, first['loc'])) or error.title}: {first['msg']}"
    # Some go on to list hundreds of architectures or weights.
    return " ".join(text.split())[:400] or repr(error)
