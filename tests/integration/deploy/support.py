"""Runs a scenario on a machine of its own: it has its own mounts, and no network but its own."""

import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from tests.daemon import environment

COMPLETION = {"prompt": [1, 2, 3], "max_tokens": 6, "temperature": 0, "ignore_eos": True}


def run(*command, **options):
    return subprocess.run(command, check=True, timeout=240, **options)


def on_own_machine(function, *paths, as_root=False):
    """Only a real root can become other users."""
    command = ["unshare", "--mount", "--net", *([] if as_root else ["--map-root-user"])]
    name = f"{function.__module__}:{function.__name__}"
    run(*command, sys.executable, "-m", "tests.namespace", name, "", *paths, env=environment())


def replace_file(path, text, scratch):
    (own := scratch / path.rpartition("/")[2]).write_text(text)
    run("mount", "--bind", own, path)


def ask(address, path, body=None, headers=None, context=None, name="localhost"):
    """The status and the text, from a host and port or a socket's path. 0 if nothing listens."""
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as plain:
        plain.settimeout(60)
        if plain.connect_ex(address):
            return 0, ""
        with closing(HTTPConnection(name)) as http:
            http.sock = context.wrap_socket(plain, server_hostname=name) if context else plain
            headers = {"Content-Type": "application/json"} | (headers or {})
            http.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = http.getresponse()
            return response.status, response.read().decode()


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()
