import os
import sys
import types

import pytest

from stepring.v1.worker_pb2 import Findings, Spec
from workers.platform import ascend
from workers.platform.ascend import devices, software


class Machine:
    """A made-up Ascend host, on which nothing is wrong until a test breaks it."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.versions = {
            "torch": "2.10.0+cpu",
            "torch-npu": "2.10.0.post4",
            "vllm": "0.23.0+empty",
            "vllm-ascend": "0.23.0rc1",
        }
        for name in ("davinci_manager", "devmm_svm", "hisi_hdc"):
            self.write(f"dev/{name}")
        # As in a container that was given four of sixteen.
        for physical_id in (2, 3, 10, 11):
            self.write(f"dev/davinci{physical_id}")
        for name in (
            "driver/version.info",
            "ascend-toolkit/set_env.sh",
            "ascend-toolkit/opp/version.info",
            "ascend-toolkit/lib64/libascendcl.so",
            "ascend-toolkit/lib64/libhccl.so",
            "nnal/atb/set_env.sh",
            "nnal/atb/lib/libatb.so",
        ):
            self.write(f"Ascend/{name}")
        home = root / "Ascend/ascend-toolkit"
        environment = {
            "PATH": f"{root}/bin:{os.defpath}",
            "ASCEND_HOME_PATH": str(home),
            "ASCEND_OPP_PATH": str(home / "opp"),
            "LD_LIBRARY_PATH": f"{home}/lib64:{root}/Ascend/nnal/atb/lib",
        }
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(devices, "DEV", root / "dev")
        monkeypatch.setattr(devices, "DRIVER", root / "Ascend/driver")
        monkeypatch.setattr(software, "INSTALL_ROOT", root / "Ascend")
        monkeypatch.setattr(software, "_version", lambda name: self.versions.get(name, ""))
        monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
        monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))

    def write(self, name, text=""):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def check(self, **settings):
        defaults = {"device": "npu", "tp": 1, "dp": 1, "cp": 1, "device_ids": [0]}
        findings = Findings(spec=Spec(**defaults | settings))
        ascend.check(findings)
        return findings


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)
