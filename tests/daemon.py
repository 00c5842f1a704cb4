"""Starts real daemons and commands for the tests and the benchmarks."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from stepring import AsyncClient, Client, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests import zygote

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "executor"]
# Under pytest, COMMAND is forked from a zygote. Any other command, such as this one, is an exec.
EXEC = ["env", *COMMAND]
UNDER_PYTEST = "PYTEST_VERSION" in os.environ
START_TIMEOUT = 600
# Settings, and what a backend sets for itself when a test runs one in this process.
NOT_INHERITED = "STEPRING_", "RANK_TABLE", "ONEDNN_PRIMITIVE_CACHE_", "LRU_CACHE_"

_reserved_ports = []


def wait_for(condition, timeout=30):
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(0.01 if waited < 1 else 0.05)  # asking takes the cores from what is waited for
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze(pid):
    """The other threads run on until the one that takes the signal has had a core."""
    os.kill(pid, signal.SIGSTOP)

    def is_stopped():
        with suppress(psutil.NoSuchProcess):  # a thread has just ended
            threads = (psutil.Process(each.id) for each in psutil.Process(pid).threads())
            return all(each.status() == psutil.STATUS_STOPPED for each in threads)

    wait_for(is_stopped)


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    # The workers import their doubles from tests/.
    folders = dict.fromkeys([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, folders))} | extra


def as_flags(settings):
    for key, value in settings.items():
        if value is None:
            continue
        yield ("--no-" if value is False else "--") + key.replace("_", "-")
        if not isinstance(value, bool):
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def popen(command, **options):
    is_forked = UNDER_PYTEST and command[: len(COMMAND)] == COMMAND
    return (zygote.Popen if is_forked else subprocess.Popen)(command, **options)


def cli(*arguments, env=None, command=COMMAND, input=None, **options):
    command = [*command, *map(str, arguments)]
    options |= dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with popen(command, env=environment(**env or {}), text=True, **options) as process:
        try:
            output = process.communicate(input, timeout=120)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


class Daemon:
    def __init__(self, command, env, address, log_file, client, stderr, cwd=None):
        self.address = address
        self.log_file = log_file
        self.client = client
        self._command, self._env, self._stderr, self._cwd = command, env, stderr, cwd
        self.start()

    def start(self, **changes):
        """Also after it has ended, as systemd would."""
        self._command = [*self._command, *as_flags(changes)]
        with self.log_file.open("a") as log:
            self.process = popen(
                self._command, env=self._env, stderr=self._stderr or log, cwd=self._cwd
            )

    def kill(self):
        self.process.kill()
        self.process.wait(15)

    @property
    def log(self):
        """The whole lines so far, parsed."""
        return [json.loads(line) for line in self.log_file.read_text().split("\n")[:-1]]

    def logged(self, text):
        return [record for record in self.log if text in record["event"]]

    @property
    def errors(self):
        return [record["event"] for record in self.log if record["level"] == "error"]

    @property
    def worker_pids(self):
        return [worker.pid for worker in self.client.status().workers]

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, self.log_file.read_text()
            with suppress(StepringError):
                return self.client.is_healthy()

        wait_for(ready, START_TIMEOUT)

    def wait_state(self, state):
        wait_for(lambda: self.client.status().state == state)

    def wait_recovered(self, incidents=1):
        """Gives the last of them."""

        def recovered():
            assert self.process.poll() is None, self.log_file.read_text()
            status = self.client.status()
            done = len(status.incidents) >= incidents and status.state == pb.STATE_READY
            return done and status.incidents[-1]

        return wait_for(recovered, START_TIMEOUT)

    def exit_code(self):
        return self.process.wait(60)

    def cli(self, name, *arguments, **options):
        return cli(name, "--target", self.address, *arguments, **options)


@contextmanager
def run_daemon(
    model, *, wait=True, env=None, command=COMMAND, stderr=None, tls=None, cwd=None, **settings
):
    """`tls` is for the daemon and its client alike."""
    # Not pytest's tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model": model, "listen": f"unix:{folder}/socket"} | settings
        if not UNDER_PYTEST:  # greedy answers to noise loop, so drafts would flatter a benchmark
            settings = {"speculate": "off"} | settings
        if tls:
            settings = {"tls_cert": tls.cert, "tls_key": tls.key, "tls_ca": tls.ca} | settings
        log_file = Path(folder, "log")
        command = [*command, "serve", *as_flags(settings)]
        env = environment(TMPDIR=folder, **env or {})
        with Client(settings["listen"], tls) as client:
            daemon = Daemon(command, env, settings["listen"], log_file, client, stderr, cwd)
            try:
                if wait:
                    daemon.wait_ready()
                yield daemon
            finally:
                daemon.process.send_signal(signal.SIGTERM)
                daemon.process.send_signal(signal.SIGCONT)
                try:
                    daemon.process.wait(15)
                finally:
                    daemon.kill()
                    if sys.exception() or UNDER_PYTEST:
                        print(log_file.read_text()[-8000:])  # pytest shows it if the test failed


def free_address():
    """It stays bound, so no other process draws it. A server with SO_REUSEADDR can still listen."""
    _reserved_ports.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


@contextmanager
def run_nodes(model, *, nodes=2, wait=True, slave=None, **settings):
    """Gives the master and its slaves, on loopback. `slave` has what differs for those."""
    settings |= {"model": model, "nodes": nodes, "wait": False}
    address = settings.pop("listen", None) or free_address()
    with ExitStack() as stack:
        daemons = [stack.enter_context(run_daemon(listen=address, **settings))]
        for rank in range(1, nodes):
            own = settings | {"node_rank": rank, "master": address} | (slave or {})
            daemons.append(stack.enter_context(run_daemon(**own)))
        for daemon in daemons if wait else ():
            daemon.wait_ready()
        yield daemons


async def complete(scheduler, prompt, **sampling):
    outputs = scheduler.generate(prompt, Sampling(**sampling), ignore_eos=True)
    return [token async for output in outputs for token in output.token_ids]


def generate(daemon, prompts, count, meanwhile=None, tls=None, **options):
    """`count` greedy tokens for each prompt. `meanwhile` is called once some have come.

    While it runs, steps come ever more slowly, so that a short output outlasts it.
    """

    async def interrupt(scheduler):
        if not meanwhile:
            return
        while (steps := scheduler.counters.steps) < 6:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        call, first = asyncio.create_task(asyncio.to_thread(meanwhile)), steps
        while not (await asyncio.wait([call], timeout=0.002))[0]:
            if steps < (steps := scheduler.counters.steps) and steps > first + 4:
                time.sleep(min(0.01 * (steps - first), 0.25))  # noqa: ASYNC251
        await call

    async def run():
        async with (
            AsyncClient(daemon.address, tls) as client,
            Scheduler(client, **options) as scheduler,
        ):
            jobs = [complete(scheduler, prompt, max_tokens=count) for prompt in prompts]
            return (await asyncio.gather(*jobs, interrupt(scheduler)))[:-1]

    return asyncio.run(run())


def prefill(*sequences, **fields):
    """A step that adds the sequences and computes all that is left of their prompts."""
    return pb.Step(
        new_sequences=sequences,
        sequence_ids=[each.id for each in sequences],
        token_counts=[len(each.token_ids) - each.computed_tokens for each in sequences],
        **fields,
    )


def tokens_by_row(result):
    tokens = iter(result.token_ids)
    return [[next(tokens) for _ in range(count)] for count in result.token_counts]
