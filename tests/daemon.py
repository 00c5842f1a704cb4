"""Starts real daemons and commands for the tests and the benchmarks."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stepring import Client, StepringError
from stepring.v1 import executor_pb2 as pb

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "executor"]
START_TIMEOUT = 600


def wait_for(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("STEPRING_")}
    # The workers import their doubles from tests/.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path} | extra


def as_flags(settings):
    for key, value in settings.items():
        yield "--" + key.replace("_", "-")
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def cli(*arguments, env=None, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


class Daemon:
    def __init__(self, process, address, log_file, client):
        self.process = process
        self.address = address
        self.log_file = log_file
        self.client = client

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

    def exit_code(self):
        return self.process.wait(60)

    def cli(self, command, *arguments, **options):
        return cli(command, "--target", self.address, *arguments, **options)


@contextmanager
def run_daemon(model, *, wait=True, env=None, command=COMMAND, stderr=None, **settings):
    # Not pytest's tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model": model, "listen": f"unix:{folder}/socket"} | settings
        log_file = Path(folder, "log")
        with log_file.open("w") as log, Client(settings["listen"]) as client:
            process = subprocess.Popen(
                [*command, "serve", *as_flags(settings)],
                env=environment(TMPDIR=folder, **env or {}),
                stderr=stderr or log,
            )
            try:
                daemon = Daemon(process, settings["listen"], log_file, client)
                if wait:
                    daemon.wait_ready()
                yield daemon
            finally:
                process.send_signal(signal.SIGTERM)
                try:
                    process.wait(15)
                finally:
                    process.kill()
                    process.wait(15)
                    print(log_file.read_text()[-5000:])  # pytest shows it if the test failed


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
