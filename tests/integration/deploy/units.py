"""Starts the shipped units as systemd would: their command, user, umask, folder and variables."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stepring import StepringError, discovery
from tests.daemon import ROOT, environment, wait_for
from tests.integration.deploy.support import COMPLETION, ask, replace_file, run, running

GROUP = 60000
SERVICE = {"user": 60000, "group": GROUP, "extra_groups": []}
MEMBER = {"user": 60001, "group": 60001, "extra_groups": [GROUP]}
OUTSIDER = {"user": 60002, "group": 60002, "extra_groups": []}
SCRIPTS = Path(sys.executable).parent
SOCKET = "unix:/run/stepring/example/stepring.sock"
HTTP = "/run/stepring-gateway/example/http.sock"


def let_all_read(*folders):
    """Python may lie in a closed folder, such as a home. In here, that has nothing else."""
    opened = {each.resolve(): os.open(each, os.O_PATH) for each in folders}
    for folder, fd in opened.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", parent)
        if not folder.exists():
            folder.mkdir(parents=True)
            run("mount", "--no-canonicalize", "--bind", f"/proc/{os.getpid()}/fd/{fd}", folder)


@contextmanager
def unit(template, *more):
    """Gives its process, and a function that waits for a line that it tells systemd."""
    text = (ROOT / "systemd" / f"{template}@.service").read_text()
    paths = {"/opt/stepring/bin": SCRIPTS, "/etc/stepring": "/run/etc", "%S": "/run/state"}
    for name, value in (paths | {"%C": "/run/cache", "%t": "/run", "%i": "example"}).items():
        text = text.replace(name, str(value))
    keys = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    assert (keys["Type"], keys["User"]) == ("notify", "stepring")
    folder = Path("/run", keys["RuntimeDirectory"])
    for each in folder, Path("/run/state/stepring"), Path("/run/cache/stepring"):
        each.mkdir(parents=True, exist_ok=True)
        os.chown(each, SERVICE["user"], GROUP)
    folder.chmod(int(keys["RuntimeDirectoryMode"], 8))
    env = environment(**dict(each.split("=") for each in keys["Environment"].split()))
    env |= {"RUNTIME_DIRECTORY": str(folder), "NOTIFY_SOCKET": f"@{template}", "TMPDIR": "/run/tmp"}
    command = [word for word in keys["ExecStart"].split() if not word.startswith("$")]
    options = {"env": env, "umask": int(keys["UMask"], 8), "cwd": "/", **SERVICE}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{template}")
        systemd.settimeout(120)

        def hear(start):
            lines = []
            while not any(line.startswith(start) for line in lines):
                lines += systemd.recv(4096).decode().splitlines()
            return lines

        with running([*command, *more], **options) as process:
            yield process, hear


def command(user, *arguments):
    options = {"capture_output": True, "text": True, "timeout": 120, "cwd": "/", **user}
    return subprocess.run([SCRIPTS / "stepring", *arguments], env=environment(), **options)


@contextmanager
def acting_as(user):
    os.setgroups(user["extra_groups"])
    os.setegid(user["group"])
    os.seteuid(user["user"])
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def found_by(user):
    with acting_as(user):
        try:
            return discovery.default_target()
        except StepringError as error:
            return str(error)


def may_connect(user, path):
    with acting_as(user), socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(path) == 0


def default_port(user):
    with acting_as(user):
        return socket.create_server(("127.0.0.1", 7650))


def only_the_group_gets_in(model):
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    os.umask(0o022)
    shutil.copytree(model, "/run/model")
    shutil.copytree(ROOT / "systemd", "/run/etc")
    run("chmod", "-R", "a+rX", "/run")
    run("mkdir", "--mode=1777", "/run/tmp")
    let_all_read(ROOT, Path(sys.prefix), Path(sys.base_prefix))
    replace_file("/etc/group", f"stepring:x:{GROUP}:\n", Path("/run"))
    config = Path("/run/etc/example.toml")
    config.write_text(re.sub(r"(?m)^revision.*", "", config.read_text()))
    assert found_by(MEMBER) == "127.0.0.1:7650"

    with ExitStack() as stack:
        gateway, hear_gateway = stack.enter_context(unit("stepring-gateway"))
        assert "READY=1" not in hear_gateway("STATUS=waiting")
        flags = "--model=/run/model", "--model-name=m", "--kv-blocks=32"
        daemon, hear_daemon = stack.enter_context(unit("stepring", *flags))
        hear_daemon("READY=1")
        hear_gateway("READY=1")

        assert command(MEMBER, "health").stdout == "ready\n"
        refused = command(OUTSIDER, "health")
        assert refused.returncode == 1
        assert "usermod --append --groups stepring" in refused.stderr
        assert "the socket's group" in command(OUTSIDER, "health", "--target", SOCKET).stderr
        for path in HTTP, SOCKET.removeprefix("unix:"):
            assert (may_connect(MEMBER, path), may_connect(OUTSIDER, path)) == (True, False)
        _, answer = ask(HTTP, "/v1/completions", COMPLETION | {"model": "m"})
        assert json.loads(answer)["usage"]["completion_tokens"] == COMPLETION["max_tokens"]

        # A daemon at the default port is still the one that is meant, unless a stranger runs it.
        with default_port(MEMBER):
            assert found_by(MEMBER) == found_by(OUTSIDER) == "127.0.0.1:7650"
        with default_port(OUTSIDER):
            assert f"several daemons: {SOCKET}, another user's" in found_by(MEMBER)

        # A gateway with no target finds the socket too.
        plain = [SCRIPTS / "stepring", "gateway"]
        with running(plain, env=environment(), cwd="/", **MEMBER):
            wait_for(lambda: ask(("127.0.0.1", 8000), "/health")[0] == 200)

        Path("/run/stepring/other").mkdir()
        assert found_by(MEMBER) == SOCKET
        with socket.create_server("/run/stepring/other/stepring.sock", family=socket.AF_UNIX):
            assert f"several daemons: {SOCKET}, unix:/run/stepring/other/" in found_by(MEMBER)
            assert command(MEMBER, "health", "--target", SOCKET).returncode == 0

        for process in gateway, daemon:
            process.terminate()
            assert process.wait(60) == 0
