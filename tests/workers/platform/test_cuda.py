"""A torch for CUDA that finds no GPU: a machine without one, or a driver that is down."""

import subprocess
from pathlib import Path

import pytest
import torch

from stepring.v1.worker_pb2 import Findings, Spec
from tests.daemon import ROOT, cli
from workers.platform import ascend, checks, cuda

NODES = ["nvidiactl", "nvidia-uvm"]
BUILT_FOR_CUDA = """
import sys
if "workers.forkserver" in sys.orig_argv:
    import torch
    torch.backends.cuda.is_built, torch.cuda.is_available = lambda: True, lambda: False
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    file = tmp_path_factory.mktemp("driver") / cuda.LIBRARY
    source = Path(__file__).with_name("cuda_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", file, source], check=True, timeout=60)
    return file


@pytest.fixture
def check(library, tmp_path, monkeypatch):
    def run(wanted, status, nodes=(), vendor="0x10de", visible=None, built=True):
        for name in nodes:
            (tmp_path / name).touch()
        (card := tmp_path / "pci/0000:3b:00.0").mkdir(parents=True, exist_ok=True)
        (card / "vendor").write_text(f"{vendor}\n")
        (card / "class").write_text("0x030200\n")
        monkeypatch.setattr(cuda, "DEV", tmp_path)
        monkeypatch.setattr(cuda, "PCI", card.parent)
        monkeypatch.setattr(cuda, "LIBRARY", "libabsent.so" if status is None else str(library))
        monkeypatch.setattr(ascend, "present", lambda: False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("DRIVER_STATUS", str(status))
        monkeypatch.delenv(cuda.VISIBLE, raising=False)
        if visible is not None:
            monkeypatch.setenv(cuda.VISIBLE, visible)
        findings = Findings(spec=Spec(device=wanted))
        checks.check(findings)
        return findings

    return run


@pytest.mark.parametrize("wanted", ["", "cuda"])
@pytest.mark.parametrize(
    ("machine", "named"),
    [
        ({"status": 999, "nodes": NODES[:1]}, "nvidia-uvm. Run `nvidia-modprobe"),
        ({"status": 100}, "nvidiactl or"),
        ({"status": 100, "visible": "GPU-8932f937"}, "nvidiactl or"),
        ({"status": 100, "nodes": NODES}, "fails with 100"),  # the GPU does not answer
        ({"status": 802, "nodes": NODES}, "fails with 802"),  # the fabric manager is not up
        ({"status": 0, "nodes": NODES}, "Install a torch for this driver"),
    ],
)
def test_a_driver_that_is_down_is_a_fault(check, wanted, machine, named):
    findings = check(wanted, **machine)
    assert (findings.spec.device, findings.problems) == ("cuda", [])
    (fault,) = findings.faults
    assert named in fault
    assert not check("cpu", **machine).faults


@pytest.mark.parametrize(
    "machine",
    [
        {"status": None},  # as in a container that was given no GPU
        {"status": 34},
        {"status": 100, "vendor": "0x1a03"},
        {"status": 100, "nodes": NODES, "visible": "7"},
        {"status": 999, "visible": ""},
        {"status": 999, "visible": "-1"},
        {"status": 999, "built": False},
    ],
)
def test_a_machine_that_offers_no_gpu_serves_on_the_cpu(check, machine):
    unasked, asked = check("", **machine), check("cuda", **machine)
    assert unasked == Findings(spec=Spec(device="cpu"))
    assert (len(asked.problems), asked.faults) == (1, [])


@pytest.mark.parametrize("command", ["serve", "check"])
def test_a_fault_exits_with_the_code_that_systemd_restarts(library, tiny_llama, command):
    folder = library.parent
    (folder / "sitecustomize.py").write_text(BUILT_FOR_CUDA)
    env = {"DRIVER_STATUS": "999", cuda.VISIBLE: "0"}
    env |= {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{folder}:{ROOT}"}
    flags = "--model", tiny_llama, "--listen", f"unix:{folder}/socket"
    ended = cli(command, *flags, env=env)
    assert ended.returncode == 1
    assert "driver is installed, but it fails with CUDA_ERROR_UNKNOWN" in ended.stderr
