"""Starts `vllm serve`, or vLLM's engine in this process, on a daemon."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.daemon import START_TIMEOUT, environment, wait_for

EXECUTOR = "stepring.vllm.RemoteExecutor"
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Server:
    """`vllm serve` on a Unix socket. It can be started again after it has ended."""

    def __init__(self, folder, model, target, flags=()):
        socket = f"{folder}/http"
        self.http = httpx.Client(
            transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=120
        )
        self._socket = Path(socket)
        self._log = Path(folder, "log")
        self._command = [Path(sys.executable).with_name("vllm"), "serve", model, "--uds", socket]
        self._command += ["--distributed-executor-backend", EXECUTOR]
        self._command += ["--enable-prompt-tokens-details", *flags]
        self._environment = environment(STEPRING_TARGET=target, HF_HUB_OFFLINE="1", **PRIVATE)
        self._environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        self.started = []

    @property
    def process(self):
        return self.started[-1]

    @property
    def log(self):
        return self._log.read_text()

    def start(self):
        self._socket.unlink(missing_ok=True)
        with self._log.open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            self.started.append(subprocess.Popen(self._command, env=self._environment, **options))

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            with suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_for(ready, START_TIMEOUT)

    def post(self, path, **body):
        response = self.http.post(f"/v1/{path}", json=body)
        assert response.is_success, response.text
        return response.json()


@contextmanager
def run_server(model, target, *flags):
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, model, target, flags)
        try:
            server.start()
            yield server
        finally:
            server.http.close()
            for process in server.started:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait(15)
            print(server.log[-8000:])  # pytest shows it if the test failed


@contextmanager
def run_engine(model, target, stepring=None, **options):
    """vLLM's own `LLM`, which needs VLLM_ENABLE_V1_MULTIPROCESSING=0 to stay in this process."""
    from vllm import LLM

    llm = LLM(
        str(model),
        distributed_executor_backend=EXECUTOR,
        additional_config={"stepring": {"target": target} | (stepring or {})},
        **options,
    )
    try:
        yield llm
    finally:
        core_of(llm).model_executor.shutdown()


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core
