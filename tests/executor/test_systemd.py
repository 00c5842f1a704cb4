import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from executor.config.load import load_settings
from executor.errors import ConfigError
from tests.daemon import COMMAND, EXEC, ROOT

UNIT = (ROOT / "systemd/stepring@.service").read_text()
UNITS = ("stepring@example.service", "stepring-nvidia.service", "stepring-gateway@example.service")


def test_systemd_accepts_the_unit(tmp_path):
    for unit in ROOT.glob("systemd/*.service"):
        text = unit.read_text().replace("/opt/stepring/bin", str(Path(sys.executable).parent))
        (tmp_path / unit.name).write_text(text)
    verified = subprocess.run(
        ["systemd-analyze", "verify", *(tmp_path / name for name in UNITS)],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert verified.returncode == 0, verified.stderr
    assert "stepring" not in verified.stderr  # an unknown key is only a warning


def test_the_unit_agrees_with_the_daemon():
    keys = dict(line.split("=", 1) for line in UNIT.splitlines() if line[:1].isupper())
    settings = load_settings({}, {}, str(ROOT / "systemd/example.toml"))
    assert int(keys["RestartPreventExitStatus"]) == ConfigError.exit_code
    assert int(keys["TimeoutStopSec"]) > settings.drain_timeout


def test_under_the_unit_the_default_address_is_its_socket():
    def listen(folder, **flags):
        return load_settings({"model": "m"} | flags, {"RUNTIME_DIRECTORY": folder}).listen

    example = load_settings({}, {}, str(ROOT / "systemd/example.toml")).listen
    assert listen("/run/stepring/example") == example == "unix:/run/stepring/example/stepring.sock"
    assert listen("/run/stepring/example", listen="127.0.0.1:1") == "127.0.0.1:1"
    assert listen("/run/another-service") == "127.0.0.1:7650"


def test_the_daemon_starts_after_the_unit_that_may_load_nvidias_modules():
    def values(unit, key):
        lines = (line.partition("=") for line in unit.splitlines())
        return [word for name, _, value in lines if name == key for word in value.split()]

    assert UNITS[1] in set(values(UNIT, "Wants")) & set(values(UNIT, "After"))
    loader = (ROOT / "systemd" / UNITS[1]).read_text()
    assert "--unified-memory" in values(loader, "ExecStart")
    # It must run at each start, with root's rights and nothing that the daemon can write.
    for key in "RemainAfterExit", "User", "EnvironmentFile", "WorkingDirectory":
        assert not values(loader, key)


@pytest.fixture(params=["file", "abstract"])
def notify_socket(request, tmp_path_factory):
    name = f"@stepring-test-{os.getpid()}"
    if request.param == "file":
        name = str(tmp_path_factory.mktemp("n") / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name.replace("@", "\0"))
        listener.settimeout(60)

        def read_until(line):
            lines = []
            while line not in lines:
                lines += listener.recv(4096).decode().splitlines()
            return lines

        yield name, read_until


def test_systemd_hears_status_readiness_the_watchdog_and_the_stop(null, notify_socket):
    name, read_until = notify_socket
    env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "1500000"}
    is_exec = name.startswith("@")  # only that shows a process's own environment
    with null(wait=False, env=env, command=EXEC if is_exec else COMMAND) as daemon:
        lines = read_until("READY=1")
        assert daemon.client.is_healthy()
        assert any(line.startswith("STATUS=starting: ") for line in lines)
        assert lines[-1].startswith("STATUS=ready: serving")
        for _ in range(2):
            read_until("WATCHDOG=1")
        fork_server = psutil.Process(daemon.process.pid).children()[0]
        assert not is_exec or "NOTIFY_SOCKET" not in fork_server.environ()
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        assert any("STATUS=recovering: rank 0" in line for line in read_until("READY=1"))
        daemon.process.terminate()
        assert read_until("STOPPING=1")[-1] == "STATUS=draining: got SIGTERM"
