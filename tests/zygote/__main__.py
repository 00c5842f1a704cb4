"""The zygote: does the imports, and then forks a command for each order on its socket."""

import ctypes
import gc
import json
import os
import pkgutil
import socket
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec, spec_from_loader

from setproctitle import setproctitle

from tests.zygote import WARM_UP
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


def serve(orders, set_by_imports):
    orders.send(b"ready")
    while True:
        order, fds, _, _ = socket.recv_fds(orders, MAX_ORDER_BYTES, 3)
        if not order:
            return
        # By way of a process that ends at once, so that whoever gave the order adopts the command.
        reader, writer = os.pipe()
        if not (middle := os.fork()):
            if pid := os.fork():
                os.write(writer, str(pid).encode())
                os._exit(0)
            fork_the_first_fork_server(set_by_imports)
            become(*json.loads(order), dict(enumerate(fds)))
        for fd in (writer, *fds):
            os.close(fd)
        os.waitpid(middle, 0)
        orders.send(os.read(reader, 32))
        os.close(reader)


def main(fd, kind, *options):
    # Its first call finds the room for a title through the environment, which is still untouched.
    setproctitle(" ".join(["zygote of", kind, *options]))
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # as every command does before it imports gRPC
    before = set(os.environ.items())
    gc.disable()
    {"clients": import_clients, "daemon": import_daemon}[kind](*options)
    gc.freeze()
    gc.enable()
    serve(socket.socket(fileno=int(fd)), dict(os.environ.items() - before))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
