"""The systems that race. Each starts its own servers, and has the device to itself."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.device.clients import MODEL_NAME, over_http, through_scheduler
from benchmarks.device.loads import Request
from benchmarks.device.servers import answers_grpc, answers_http, running
from benchmarks.machine import VLLM_ENVIRONMENT, VLLM_OFF_THE_NETWORK
from tests.daemon import COMMAND, as_flags, free_address

# On the CPU the run only shows that all this works, so it starts as quickly as it can.
SMOKE_VLLM = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 29}
SMOKE_DAEMON = {"kv_gib": 0.5}


@dataclass(frozen=True)
class Setup:
    model: Path
    device: str
    max_model_len: int
    step_tokens: int  # vLLM's default on this device, which the daemon is given too
    logs: Path

    @property
    def variables(self) -> dict[str, str]:
        return VLLM_ENVIRONMENT if self.device == "cpu" else VLLM_OFF_THE_NETWORK


@dataclass(frozen=True)
class System:
    serve: Callable[[Setup], AbstractContextManager[str]]  # gives its address
    connect: Callable[[str], AbstractAsyncContextManager[Request]] = over_http


@contextmanager
def _vllm_serve(setup: Setup, **options: object) -> Iterator[str]:
    address = free_address()
    host, _, port = address.partition(":")
    options |= {"host": host, "port": port, "served_model_name": MODEL_NAME}
    # The gateway logs no requests either.
    options |= {"max_model_len": setup.max_model_len, "disable_uvicorn_access_log": True}
    flags = as_flags(options | (SMOKE_VLLM if setup.device == "cpu" else {}))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(setup.model), *flags]
    with running(command, setup.variables, setup.logs / "vllm.log", partial(answers_http, address)):
        yield address


@contextmanager
def _daemon(setup: Setup, backend: str = "vllm") -> Iterator[str]:
    address = free_address()
    settings = {"model": setup.model, "model_name": MODEL_NAME, "listen": address}
    settings |= {"backend": backend, "device": setup.device}
    settings |= {"max_model_len": setup.max_model_len, "max_step_tokens": setup.step_tokens}
    flags = as_flags(settings | (SMOKE_DAEMON if setup.device == "cpu" else {}))
    command, log = [*COMMAND, "serve", *flags], setup.logs / "daemon.log"
    with running(command, setup.variables, log, partial(answers_grpc, address)):
        yield address


@contextmanager
def _gateway(setup: Setup, backend: str = "vllm") -> Iterator[str]:
    address = free_address()
    with _daemon(setup, backend) as target:
        command = [*COMMAND, "gateway", "--target", target, "--listen", address]
        with running(command, {}, setup.logs / "gateway.log", partial(answers_http, address)):
            yield address


@contextmanager
def _plugin(setup: Setup) -> Iterator[str]:
    with (
        _daemon(setup) as target,
        _vllm_serve(
            setup,
            distributed_executor_backend="stepring.vllm.RemoteExecutor",
            additional_config={"stepring": {"target": target}},
        ) as address,
    ):
        yield address


SYSTEMS = {
    "vllm": System(_vllm_serve),
    "gateway": System(_gateway),
    "scheduler": System(_daemon, through_scheduler),
    "plugin": System(_plugin),
    "torch": System(partial(_gateway, backend="torch")),
}
