"""Which daemon the plug-in takes."""

import socket

from stepring import discovery
from stepring.vllm.options import Options


def test_with_no_target_it_finds_the_units_socket(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("u")
    monkeypatch.setattr(discovery, "UNITS", folder)
    monkeypatch.setattr(discovery, "_PORT", 0)  # at which nothing listens
    monkeypatch.delenv("STEPRING_TARGET", raising=False)
    assert Options().target == "127.0.0.1:7650"
    (path := folder / "a" / discovery.SOCKET).parent.mkdir()
    with socket.create_server(str(path), family=socket.AF_UNIX):
        assert Options().target == f"unix:{path}"
        assert Options(target="unix:named").target == "unix:named"
