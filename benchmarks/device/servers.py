"""A server's process: its log, the wait until it is up, and an end that frees the device."""

import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stepring import Client, StepringError
from tests.daemon import environment, is_gone, wait_for

START_TIMEOUT, STOP_TIMEOUT = 1800, 60


@contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str], log: Path, is_up: Callable[[], bool]
) -> Iterator[int]:
    """Gives its pid."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        server = psutil.Popen(
            command,
            env=environment(**variables),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    family = {server}
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_up():
            if (code := server.poll()) is not None:
                raise RuntimeError(f"a server exited with {code} as it started; see {log}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"a server was not up after {START_TIMEOUT} s; see {log}")
            family |= _descendants(server)
            time.sleep(0.5)
        family |= _descendants(server)
        yield server.pid
    finally:
        _stop(server, family | _descendants(server))


def answers_http(address: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://{address}/health", timeout=5):
        return True
    return False


def answers_grpc(address: str) -> bool:
    with suppress(StepringError), Client(address) as client:
        return client.is_healthy()
    return False


def _descendants(server: psutil.Process) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return set(server.children(recursive=True))
    return set()


def _stop(server: psutil.Popen, family: set[psutil.Process]) -> None:
    """A worker that outlived its server would keep the device's memory from the next system."""
    try:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            server.terminate()
            server.wait(STOP_TIMEOUT)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait(STOP_TIMEOUT)
        wait_for(lambda: all(is_gone(process.pid) for process in family), STOP_TIMEOUT)
