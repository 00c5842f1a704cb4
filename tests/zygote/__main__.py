"""The zygote: does the imports, and then forks a command for each connection to its socket."""

import ctypes
import gc
import json
import os
import pkgutil
import selectors
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec, spec_from_loader
from pathlib import Path

from setproctitle import setproctitle

from tests.zygote import JOIN, NOHUP, WARM_UP
from tests.zygote.forked import MAX_ORDER_BYTES, Forked, become

PR_SET_PDEATHSIG = 1
FORK_SERVER = "workers.forkserver"
WORKERS = "workers.forking", "workers.rpc.serve", "workers.backends.torch"
RESOLVER = "workers.resolver.model", "transformers.models.llama.configuration_llama"
SETTINGS = "executor.cli.flags"
DAEMON = "uvloop", "executor.daemon", "executor.cli.serve", "executor.cli.check"
GATEWAY = "stepring.gateway.app", "stepring.gateway.server"


def import_clients():
    commands = pkgutil.iter_modules(import_module("executor.cli").__path__, "executor.cli.")
    _import(*(command.name for command in commands), *GATEWAY, *_extras())


def import_daemon(vllm_device=None):
    """In the fork server's own order. The daemon comes last, since it brings gRPC."""
    from stepring.v1.worker_pb2 import Spec
    from workers.backends import registry
    from workers.platform.process import prepare
    from workers.resolver.early import import_without_torch

    prepare(os.getppid())
    # That signal would come when the thread ends that happened to ask for this zygote.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, 0)
    sys.modules["grpc"] = None
    _import(*WORKERS, *WARM_UP)
    if vllm_device in ("cpu", "npu"):
        registry.find("vllm").preload(Spec(backend="vllm", device=vllm_device))
    _import(*_extras())
    if not find_spec("vllm"):  # whose workers would inherit that
        import_without_torch()
    _import(*RESOLVER)
    del sys.modules["grpc"]
    _import(SETTINGS)
    shared = set(sys.modules)
    _import(*DAEMON)
    # Each daemon imports these anew, since some draw its ids as they are imported.
    for name in sorted(sys.modules.keys() - shared, reverse=True):
        package, _, module = name.rpartition(".")
        if name.startswith("executor."):
            del sys.modules[name], vars(sys.modules[package])[module]
    sys.meta_path.insert(0, Reimport(sys.modules["grpc"]))


class Reimport:
    """The fork server drops gRPC from sys.modules. A second copy would lack its submodules."""

    def __init__(self, module):
        self._module = module

    def find_spec(self, name, *_):
        return spec_from_loader(name, self) if name == self._module.__name__ else None

    def create_module(self, spec):
        return self._module

    def exec_module(self, module):
        pass


def _extras():
    return filter(None, os.environ.get("ZYGOTE_PRELOAD", "").split(","))


def _import(*modules):
    for module in modules:
        import_module(module)


def fork_the_first_fork_server(set_by_imports):
    """A daemon starts that one before gRPC. Any later one is an exec."""
    real = subprocess.Popen

    class ForkServer(Forked):
        def fork(self, arguments, env, cwd, fds):
            if not (pid := os.fork()):
                if self.new_session:
                    os.setsid()
                become(arguments, env | set_by_imports, cwd, fds)
            return pid

    class Popen(real):
        def __new__(cls, args, *more, **options):
            if FORK_SERVER not in args:
                return super().__new__(cls)
            subprocess.Popen = real
            return ForkServer(args, *more, **options)

    subprocess.Popen = Popen


def join_namespaces_of(pid):
    for kind in "user", "net":
        own, wanted = (Path(f"/proc/{each}/ns/{kind}") for each in ("self", pid))
        if own.readlink() != wanted.readlink():
            with wanted.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


class Server:
    def __init__(self, address, owner, set_by_imports):
        self._set_by_imports = set_by_imports
        self._running = {}  # each command's pid, by its caller's connection
        self._selector = selectors.PollSelector()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(address)
        self._listener.listen()
        self._watch(self._listener, self._accept)
        self._watch(os.pidfd_open(owner), self._end)

    def serve(self):
        while True:
            key, _ = self._selector.select()[0]  # one may close the descriptor of the next
            key.data()

    def _watch(self, file, handler):
        self._selector.register(file, selectors.EVENT_READ, handler)

    def _accept(self):
        caller, _ = self._listener.accept()
        self._watch(caller, partial(self._read, caller))

    def _read(self, caller):
        order = None
        with suppress(ConnectionError):
            order, fds, _, _ = socket.recv_fds(caller, MAX_ORDER_BYTES, 3)
        if order:
            self._fork(caller, *json.loads(order), fds)
            return
        if pid := self._running.pop(caller, None):
            os.kill(pid, signal.SIGKILL)
        self._selector.unregister(caller)
        caller.close()

    def _fork(self, caller, arguments, env, cwd, fds):
        if not (pid := os.fork()):
            join_namespaces_of(env.pop(JOIN))
            fork_the_first_fork_server(self._set_by_imports)
            become(arguments, env, cwd, dict(enumerate(fds)), nohup=NOHUP in env)
        for fd in fds:
            os.close(fd)
        self._running[caller], exit_fd = pid, os.pidfd_open(pid)
        self._watch(exit_fd, partial(self._reap, caller, pid, exit_fd))
        with suppress(OSError):
            caller.send(str(pid).encode())

    def _reap(self, caller, pid, exit_fd):
        self._running.pop(caller, None)
        self._selector.unregister(exit_fd)
        os.close(exit_fd)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError):
            caller.send(str(code).encode())

    def _end(self):
        for pid in self._running.values():
            os.kill(pid, signal.SIGKILL)
        os._exit(0)


def main(address, owner, kind, *options):
    # Its first call finds the room for a title through the environment, which is still untouched.
    setproctitle(" ".join(["zygote of", kind, *options]))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as every command does before it imports gRPC
    starting = os.dup(1)
    os.dup2(2, 1)
    before = set(os.environ.items())
    gc.disable()
    {"clients": import_clients, "daemon": import_daemon}[kind](*options)
    gc.freeze()
    gc.enable()
    server = Server(address, int(owner), dict(os.environ.items() - before))
    os.close(starting)
    server.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
