"""Forks `stepring` commands from a zygote: a process that has already done their imports.

A forked command is its caller's own child, with the arguments, environment, folder and streams
that an exec would have given it. A daemon's first fork server is forked too.

What a zygote imports:

- for `serve` and `check`: the daemon, the workers and the torch backend;
- with `--backend vllm`, where vLLM is installed: also what that backend preloads for `--device`;
- for the other commands: the clients and the gateway;
- last, the modules that the command's environment lists in ZYGOTE_PRELOAD, with commas between.
  Importing them must start no thread, no gRPC and no device.

Libraries read their environment as they are imported, so each environment has a zygote of its own.
Only the variables in READ_LATE may differ among the commands of one zygote.

A forked daemon holds torch, its workers hold gRPC, and neither tears its interpreter down. A test
of such things needs an exec: see EXEC in tests/daemon.py.
"""

import ctypes
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import pairwise
from tempfile import TemporaryFile

from tests.zygote.forked import MAX_ORDER_BYTES, Forked

# Prefixes of names.
READ_LATE = (
    "CHAOS_",
    "HOST_IP",
    "LORA_SWITCHES",
    "MIES_",
    "NETWORK_FAULTS",
    "PYTEST_",
    "QUEUED_",
    "RANK_TABLE_FILE",
    "STEPRING_",
    "TMPDIR",
)
# What each worker would import as it warms up.
WARM_UP = "numpy.ma", "numpy.random", "workers.sampling.c_kernel"
MAX_ZYGOTES = 5
IMPORT_TIMEOUT = 600
PR_SET_CHILD_SUBREAPER, PR_GET_CHILD_SUBREAPER = 36, 37

_zygotes = {}  # the one that was used last comes last
_turn = threading.Lock()


class Popen(Forked):
    """For `python -P -m executor ...`."""

    def fork(self, arguments, env, cwd, fds):
        order = json.dumps([arguments, env, cwd]).encode()
        with _turn:
            return _zygote_for(arguments, env).fork(order, fds)


def pids():
    return {zygote.process.pid for zygote in _zygotes.values()}


class _Zygote:
    """It ends when its socket closes, and so with this process."""

    def __init__(self, imports, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(IMPORT_TIMEOUT)
        with theirs, TemporaryFile("w+") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "tests.zygote", str(theirs.fileno()), *imports],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )
            theirs.close()
            if not self._socket.recv(MAX_ORDER_BYTES):
                self.close()
                output.seek(0)
                raise RuntimeError(f"the zygote for {imports} did not start:\n{output.read()}")

    def fork(self, order, fds):
        with _adopting_orphans():
            socket.send_fds(self._socket, [order], list(fds.values()))
            return int(self._socket.recv(MAX_ORDER_BYTES))

    def close(self):
        self._socket.close()
        self.process.kill()
        self.process.wait(15)


def _zygote_for(arguments, env):
    imports = _imports_for(arguments)
    # Without vLLM or an extra module, only the download calls the hub, and that is an exec.
    late = READ_LATE if imports[1:] or "ZYGOTE_PRELOAD" in env else (*READ_LATE, "HF_")
    early = {name: value for name, value in env.items() if not name.startswith(late)}
    key = imports, frozenset(early.items())
    zygote = _zygotes.pop(key, None)
    if zygote and zygote.process.poll() is not None:
        zygote.close()
        zygote = None
    _zygotes[key] = zygote = zygote or _Zygote(imports, early)
    if len(_zygotes) > MAX_ZYGOTES:
        _zygotes.pop(next(iter(_zygotes))).close()
    return zygote


def _imports_for(arguments):
    after = dict(pairwise(arguments))
    if after.get("executor") not in ("serve", "check"):
        return ("clients",)
    if after.get("--backend") == "vllm" and find_spec("vllm"):
        return "daemon", after.get("--device", "cpu")
    return ("daemon",)


@contextmanager
def _adopting_orphans():
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    assert prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(before)) == 0
    assert prctl(PR_SET_CHILD_SUBREAPER, 1) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, before)
