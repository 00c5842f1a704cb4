"""Only what a person has to fix is a config error, after which systemd does not try again."""

import errno
import socket
import ssl

import pytest
from safetensors import SafetensorError

from stepring.v1.worker_pb2 import Failure
from workers.backends.vllm.failures import explained
from workers.errors import ConfigError, WorkerError
from workers.platform.failures import failure_kind


def wrapped(cause):
    error = ValueError("the checkpoint could not be read")
    error.__cause__ = cause
    return error


PASSING = [
    OSError(errno.EIO, "Input/output error"),
    OSError(errno.ENOSPC, "No space left on device"),
    OSError(errno.EADDRINUSE, "Address already in use"),
    socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"),
    SafetensorError("Stale file handle (os error 116)"),
    wrapped(OSError(errno.EDQUOT, "Disk quota exceeded")),
]
LASTING = [
    FileNotFoundError(errno.ENOENT, "No such file or directory"),
    ValueError("unknown quantization method"),
    wrapped(PermissionError(errno.EACCES, "Permission denied")),
    wrapped(socket.gaierror(socket.EAI_NONAME, "Name or service not known")),
    wrapped(ssl.SSLError(9, "PEM lib")),
]


@pytest.mark.parametrize("cause", PASSING + LASTING, ids=repr)
def test_a_config_error_is_one_only_if_its_cause_lasts(cause):
    error = ConfigError("cannot read the weights")
    error.__context__ = cause
    assert (failure_kind(error) == Failure.KIND_CONFIG) == (cause in LASTING)


@pytest.mark.parametrize("cause", [*PASSING, RuntimeError("a compiler died"), *LASTING], ids=repr)
def test_so_is_what_vllm_raises_while_it_loads(cause):
    with pytest.raises(WorkerError, match="load the model") as raised, explained("load the model"):
        raise cause
    assert (failure_kind(raised.value) == Failure.KIND_CONFIG) == (cause in LASTING)
