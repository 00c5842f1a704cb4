"""`stepring doctor`."""

import json
import resource
import socket
import sys
from collections import namedtuple
from importlib import metadata

import pytest

from executor.cli import doctor
from executor.config.load import read_settings
from executor.doctor import devices, limits, ports, versions
from tests.daemon import cli
from tests.workers.platform.ascend.conftest import Machine
from workers.platform import cuda, inventory

SECRET = "hunter2"


def texts(findings, verdict):
    return "\n".join(each.text for each in findings if each.verdict == verdict)


def settings_of(**flags):
    return read_settings(flags, {}, needs_model=False)[0]


def test_each_problem_has_its_remedy_and_the_report_has_no_secret(tmp_path):
    (config := tmp_path / f"{SECRET}.toml").write_text(f"""
        model = "{SECRET}/model"
        early_stopping_text = "{SECRET} is a prompt"
        backend_options = {{ hf_token = "{SECRET}", {SECRET} = 1 }}
        lora_modules = {{ {SECRET} = "/{SECRET}" }}
        swap_gib = "{SECRET}"
        api_key_{SECRET} = "{SECRET}"
        dtype = "bfloat16"
        device_ids = [3]
    """)
    names = "HF_TOKEN", "STEPRING_API_KEY", "https_proxy", "NCCL_TOKEN", "STEPRING_PASSWORD"
    env = dict.fromkeys(names, SECRET) | {"HOME": f"/no/{SECRET}", "SOC_VERSION": "ascend910b1"}
    flags = [f"--tls-{name}=/no/{SECRET}" for name in ("cert", "key", "ca")]
    flags += ["--config", config, "--device=npu", f"--backend={SECRET}:Backend"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags += [f"--listen=127.0.0.1:{taken.getsockname()[1]}", "--report"]
        done = cli("doctor", *flags, env=env, cwd=tmp_path)
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()
    shown = " ".join(done.stdout.split())
    assert (done.returncode, done.stderr) == (1, "")
    assert "already in use; stop what is there" in shown
    assert "There is no Ascend driver" in shown
    assert f"(got '{SECRET}')" in shown

    written = (tmp_path / "stepring-report.json").read_text()
    assert SECRET not in written
    assert str(tmp_path) not in written
    report = json.loads(written)
    assert "There is no Ascend driver" in written
    assert report["packages"]["torch"] == metadata.version("torch")
    assert (report["settings"]["dtype"], report["settings"]["device_ids"]) == ("bfloat16", [3])
    assert report["variables"]["SOC_VERSION"] == "ascend910b1"


def test_a_process_that_crashes_on_the_driver_is_a_problem(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    assert "ended with code 1" in texts(devices.examine(settings_of(), [0])[1], "problem")


def test_a_problem_is_named_once(monkeypatch):
    monkeypatch.setattr(devices, "examine", lambda *_: ("cpu", []))
    flags = {"listen": "127.0.0.1:0", "tls_cert": "node.pem"}
    found = doctor._examine(*read_settings(flags, {}, needs_model=False))
    assert texts(found, "problem").count("mutual TLS needs") == 1


def test_drivers_and_a_card_that_has_none(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    machine.write("Ascend/driver/version.info", "Version=25.2.0\nascendhal_version=7.35.23\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann-9.1.0"))
    nvidia = machine.write("nvidia", "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  S")
    monkeypatch.setattr(inventory, "NVIDIA_VERSION", nvidia)
    assert list(inventory.drivers()) == ["NVIDIA 580.65.06", "Ascend 25.2.0", "CANN 9.1.0"]

    monkeypatch.setattr(cuda, "PCI", tmp_path / "pci")
    machine.write("pci/0/vendor", "0x19e5\n")
    machine.write("pci/0/class", "0x020000\n")  # a network card
    assert not list(inventory.unused_cards())
    machine.write("pci/0/class", "0x120000\n")
    assert "an Ascend NPU, but no driver" in next(inventory.unused_cards())


def test_a_package_that_is_too_old_or_missing(monkeypatch):
    assert {each.verdict for each in versions.examine()} == {"ok"}
    changed, real = {"grpcio": "1.60.0", "fastapi": ""}, versions._version
    monkeypatch.setattr(versions, "_version", lambda name: changed.get(name, real(name)))
    found = list(versions.examine())
    assert texts(found, "problem").startswith("grpcio is 1.60.0. Run `pip install 'grpcio>=")
    assert texts(found, "warning").startswith("fastapi is not installed")


def test_low_limits_and_a_containers_shared_memory(monkeypatch):
    low = {resource.RLIMIT_NOFILE: (256, 1024), resource.RLIMIT_MEMLOCK: (65536, 65536)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: low.get(kind, (-1, -1)))
    assert not texts(limits.examine("cpu", 1), "warning")
    warnings = texts(limits.examine("npu", 8), "warning")
    assert "LimitNOFILE=" in warnings
    assert "--ulimit memlock" in warnings

    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("usage", "free")(64 << 20))
    assert not texts(limits.shared_memory("npu", 1), "warning")
    assert "--shm-size" in texts(limits.shared_memory("npu", 2), "warning")


def test_every_workers_port_is_tried_and_a_socket_is_not_called(tmp_path_factory):
    path = tmp_path_factory.mktemp("d") / "s"
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        socket.create_server(str(path), family=socket.AF_UNIX) as daemon,
    ):
        port = taken.getsockname()[1]
        found = list(ports.examine(settings_of(listen=f"unix:{path}", kv_port=port - 1), 2))
        daemon.setblocking(False)
        with pytest.raises(BlockingIOError):
            daemon.accept()
    assert f"{port} is already in use" in texts(found, "problem")
    assert "exists" in texts(found, "warning")
