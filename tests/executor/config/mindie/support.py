"""Edited copies of the sample files, and what stepring makes of them."""

import json
from pathlib import Path

import pytest

from executor.config.load import load_settings, read_settings
from executor.errors import ConfigError

FILES = Path(__file__).parent / "files"
GONE = object()
MASTER = {"MIES_CONTAINER_IP": "127.0.0.1"}


class Files:
    def __init__(self, folder):
        self.folder = folder

    def config(self, **changes):
        """A key changes where it stands. A new one goes in the model's entry."""
        content = self.sample("config.json")
        backend = content["BackendConfig"]
        deploy = backend["ModelDeployConfig"]
        model = deploy["ModelConfig"][0]
        sections = content["ServerConfig"], backend, deploy, backend["ScheduleConfig"]
        for key, value in changes.items():
            _change(next((each for each in sections if key in each), model), key, value)
        return self.write("config.json", content)

    def cluster(self, **changes):
        return self.config(
            **{"multiNodesInferEnabled": True, "interNodeTLSEnabled": False} | changes
        )

    def flat(self, **changes):
        content = self.sample("flat.json")
        for key, value in changes.items():
            _change(content, key, value)
        return self.write("flat.json", content)

    def table(self, edit=None, *, hosts=(), **changes):
        """In the sample, the master is the second server."""
        content = self.sample("ranks.json")
        for server, host in zip(reversed(content["server_list"]), hosts, strict=False):
            server["container_ip"] = host
        if edit:
            edit(content["server_list"])
        for key, value in changes.items():
            _change(content, key, value)
        return self.write("ranks.json", content)

    def sample(self, name):
        return json.loads((FILES / name).read_text())

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(path)


def _change(section, key, value):
    if value is GONE:
        del section[key]
    else:
        section[key] = value


def load(file, environ=(), **flags):
    return load_settings(flags, dict(environ), file)


def sources_of(file, environ=(), **flags):
    return read_settings(flags, dict(environ), file)[1]


def refusal(file, environ=(), **flags):
    with pytest.raises(ConfigError) as error:
        load(file, environ, **flags)
    return str(error.value)
