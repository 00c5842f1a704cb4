"""Forks `stepring` commands from a zygote: a process that has already done their imports.

A forked command has the arguments, environment, folder, streams and network namespace that an exec
would have given it. It is the zygote's child, and is killed if its caller ends. A daemon's first
fork server is forked too.

What a zygote imports:

- for `serve` and `check`: the daemon, the workers and the torch backend;
- with `--backend vllm`, where vLLM is installed: also what that backend preloads for `--device`;
- for the other commands: the clients and the gateway;
- last, the modules that the command's environment lists in ZYGOTE_PRELOAD, with commas between.
  Importing them must start no thread, no gRPC and no device.

Libraries read their environment as they are imported, so each environment has a zygote of its own.
Only the variables in READ_LATE may differ among the commands of one zygote. After `share()`, the
processes that this one starts use the same zygotes.

A forked daemon holds torch, its workers hold gRPC, and neither tears its interpreter down. A test
of such things needs an exec: see EXEC in tests/daemon.py.
"""

import fcntl
import hashlib
import json
import os
import select
import socket
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.zygote.forked import MAX_ORDER_BYTES, Forked

# In a command's environment: the pid whose namespaces it joins, and to start as under nohup.
JOIN, NOHUP = "ZYGOTE_JOIN", "ZYGOTE_NOHUP"
SHARED = "ZYGOTE_SHARED"
# Prefixes of names.
READ_LATE = (
    "CHAOS_",
    "HOST_IP",
    "LORA_SWITCHES",
    "MIES_",
    "NETWORK_FAULTS",
    "NOTIFY_SOCKET",
    "PYTEST_",
    "QUEUED_",
    "RANK_TABLE_FILE",
    "STEPRING_",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "WATCHDOG_USEC",
    JOIN,
    NOHUP,
)
# What each worker would import as it warms up.
WARM_UP = "numpy.ma", "numpy.random", "workers.sampling.c_kernel"
IMPORT_TIMEOUT = 600

_started = []


class Popen(Forked):
    """For `python -P -m MODULE ...`. The zygote answers with its pid, and then its exit code."""

    def fork(self, arguments, env, cwd, fds):
        self._zygote = connect(arguments, env)
        order = json.dumps([arguments, {JOIN: str(os.getpid())} | env, cwd]).encode()
        socket.send_fds(self._zygote, [order], list(fds.values()))
        return int(self._zygote.recv(MAX_ORDER_BYTES))

    def poll(self):
        return self._await_code(0)

    def wait(self, timeout=None):
        if (code := self._await_code(timeout)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return code

    def __del__(self):
        """There is no child to reap."""

    def _await_code(self, timeout):
        poller = select.poll()
        poller.register(self._zygote, select.POLLIN)
        if poller.poll(None if timeout is None else max(0, 1000 * timeout)):
            # It stays there for other threads that wait.
            self.returncode = int(self._zygote.recv(MAX_ORDER_BYTES, socket.MSG_PEEK))
        return self.returncode


def share():
    os.environ[SHARED] = "{}:{}".format(*_home())


def pids():
    """Of the zygotes that this process has started."""
    return {zygote.pid for zygote in _started}


def connect(arguments, env):
    """To the zygote for this command, which is started unless it runs."""
    imports = _imports_for(arguments)
    # Without vLLM or an extra module, only the download calls the hub, and that is an exec.
    late = READ_LATE if imports[1:] or "ZYGOTE_PRELOAD" in env else (*READ_LATE, "HF_")
    early = {name: value for name, value in env.items() if not name.startswith(late)}
    key = json.dumps([sys.executable, imports, early], sort_keys=True, default=str)
    owner, folder = _home()
    address = Path(folder, hashlib.sha256(key.encode()).hexdigest()[:16])
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with address.with_suffix(".log").open("a+") as output:
        fcntl.lockf(output, fcntl.LOCK_EX)
        if connection.connect_ex(str(address)):
            print(key, file=output, flush=True)
            _start(imports, early, address, owner, output)
            connection.connect(str(address))
    connection.settimeout(IMPORT_TIMEOUT)
    return connection


def _start(imports, env, address, owner, output):
    networks = {Path(f"/proc/{pid}/ns/net").readlink() for pid in (owner, "self")}
    assert len(networks) == 1, "a zygote that starts in a namespace could not serve those outside"
    address.unlink(missing_ok=True)
    command = [sys.executable, "-u", "-P", "-m", "tests.zygote", address, owner, *imports]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": output}
    _started.append(zygote := subprocess.Popen(command, env=env, **streams))
    with zygote.stdout:  # which it closes once it listens
        assert select.select([zygote.stdout], [], [], IMPORT_TIMEOUT)[0]
    output.seek(0)
    assert address.exists(), f"the zygote for {imports} did not start:\n{output.read()}"


def _home():
    """The pid with which the zygotes end, and the folder of their sockets."""
    if SHARED in os.environ:
        return os.environ[SHARED].split(":", 1)
    return str(os.getpid()), _folder_of(os.getpid()).name


@cache
def _folder_of(pid):
    return TemporaryDirectory(prefix=f"zygotes-{pid}-")


def _imports_for(arguments):
    after = dict(pairwise(arguments))
    if after.get("-m") == "executor" and after["executor"] not in ("serve", "check"):
        return ("clients",)
    if after.get("--backend") == "vllm" and find_spec("vllm"):
        return "daemon", after.get("--device", "cpu")
    return ("daemon",)
