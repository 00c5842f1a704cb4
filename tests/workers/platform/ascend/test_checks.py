import json
import os
import shutil
import subprocess
import sys

import pytest

from stepring.v1.worker_pb2 import Spec
from workers.distributed.rendezvous import Rendezvous
from workers.platform import ascend
from workers.platform.ascend import devices


def test_a_healthy_machine_has_no_problem(machine):
    assert ascend.present()
    findings = machine.check(tp=4, device_ids=[3, 2, 1, 0])
    assert [*findings.problems, *findings.faults] == []


def test_a_bare_machine_hears_of_everything_at_once(machine):
    shutil.rmtree(machine.root)
    machine.versions = {"torch": "2.10.0"}
    assert not ascend.present()
    driver, cann, torch_npu, vllm_ascend, nnal = machine.check(backend="vllm").problems
    assert "no Ascend driver" in driver
    assert "Install the CANN toolkit" in cann
    assert "torch_npu is not installed" in torch_npu
    assert "needs vllm-ascend" in vllm_ascend
    assert "Install CANN's NNAL" in nnal


@pytest.mark.parametrize("nodes", ["davinci_manager", "davinci[0-9]*"])
def test_a_container_without_some_nodes(machine, nodes):
    for node in devices.DEV.glob(nodes):
        node.unlink()
    findings = machine.check()
    assert not findings.problems, "after a boot the nodes may yet come, so this is worth a restart"
    (fault,) = findings.faults
    assert "a container needs --device" in fault


def test_only_the_nodes_in_use_must_be_accessible(machine, monkeypatch):
    # File modes would not stop root.
    node, access = devices.DEV / "davinci10", os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != node and access(path, mode))
    assert not machine.check(device_ids=[1]).problems
    (problem,) = machine.check(device_ids=[2]).problems
    assert f"{node}. Add the user to the group {node.group()}" in problem


def test_device_ids_count_the_visible_devices(machine):
    os.environ[devices.VISIBLE] = "1,3"
    assert devices.driver_ids([1, 0]) == [3, 1]


@pytest.mark.parametrize(
    ("visible", "device_ids", "message"),
    [
        ("", [0], "not a list"),
        ("0, 1", [0], "not a list"),
        ("0-3", [0], "not a list"),
        ("2,1", [0], "Write 1,2,"),
        ("1,1", [0], "must ascend"),
        ("10,11", [0], "names NPU 11, but the driver shows only 4"),
        ("2,3", [2, 3], "NPU 3 is needed, but ASCEND_RT_VISIBLE_DEVICES=2,3 shows only 2"),
        (None, [4], "the driver shows only 4"),
        (None, [1, 1], "twice"),
    ],
)
def test_bad_device_lists(machine, visible, device_ids, message):
    if visible is not None:
        os.environ[devices.VISIBLE] = visible
    (problem,) = machine.check(device_ids=device_ids).problems
    assert message in problem


def test_installed_but_not_sourced_names_the_scripts(machine):
    for name in ("ASCEND_HOME_PATH", "ASCEND_OPP_PATH", "LD_LIBRARY_PATH"):
        del os.environ[name]
    cann, nnal = machine.check().problems
    assert f"source {machine.root}/Ascend/ascend-toolkit/set_env.sh" in cann
    assert f"source {machine.root}/Ascend/nnal/atb/set_env.sh" in nnal


def test_torch_npu_must_match_torch(machine):
    machine.versions["torch"] = "2.11.0"
    (problem,) = machine.check().problems
    assert "torch is 2.11.0. Install the CPU build of torch==2.10.0" in problem


@pytest.mark.parametrize(("vllm", "message"), [("0.22.1", "0.22.1"), ("", "not installed")])
def test_vllm_must_match_only_for_its_backend(machine, vllm, message):
    machine.versions["vllm"] = vllm
    (problem,) = machine.check().problems
    assert f"made for vLLM 0.23.0, but vLLM is {message}" in problem
    assert not machine.check(backend="torch").problems


def test_whatever_the_import_raises_is_a_problem(machine, monkeypatch):
    module = machine.write("site/torch_npu.py", "raise Exception('no compiler package')")
    monkeypatch.syspath_prepend(module.parent)
    del sys.modules["torch_npu"]
    (problem,) = machine.check().problems
    assert "torch_npu does not load: no compiler package" in problem


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("HCCL_CONNECT_TIMEOUT", "120", "60"),
        ("HCCL_CONNECT_TIMEOUT", "7200", "7201"),
        ("HCCL_EXEC_TIMEOUT", "0", "5m"),
        ("HCCL_BUFFSIZE", "1024", "0"),
        ("HCCL_IF_IP", "127.0.0.1", "192.0.2.255"),
        ("HCCL_SOCKET_IFNAME", "nosuch,l", "nosuch"),
        ("HCCL_SOCKET_IFNAME", "=lo", "=l"),
        ("HCCL_SOCKET_IFNAME", "^=l", "^"),
    ],
)
def test_hccl_settings_count_with_several_ranks(machine, name, good, bad):
    os.environ[name] = good
    assert not machine.check(tp=2, device_ids=[0, 1]).problems
    os.environ[name] = bad
    assert not machine.check().problems
    for size in ("tp", "dp", "cp"):
        (problem,) = machine.check(**{size: 2}, device_ids=[0, 1]).problems
        assert f"{name}={bad}" in problem


def test_ranks_wait_longer_for_each_other_than_hccl_would(machine):
    ascend.load()
    assert int(os.environ["HCCL_CONNECT_TIMEOUT"]) > 120


@pytest.mark.parametrize(
    ("rendezvous", "given", "address"),
    [
        ("tcp://127.0.0.2:1", {}, "127.0.0.1"),  # this node's end of the route
        ("tcp://127.0.0.2:1", {"HCCL_IF_IP": "127.0.0.3"}, "127.0.0.3"),
        ("tcp://127.0.0.2:1", {"HCCL_SOCKET_IFNAME": "lo"}, None),
        ("0-alone", {}, None),
    ],
)
def test_hccl_takes_the_route_to_the_master_unless_told(machine, rendezvous, given, address):
    os.environ.update(given)
    Rendezvous(Spec(scratch_dir=str(machine.root)), 1).init_method(rendezvous)
    assert os.environ.get("HCCL_IF_IP") == address


def test_vllm_ascend_does_not_bind_unasked(machine):
    options = {"quantization": "ascend", "additional_config": {"weight_nz_mode": 0}}
    spec = machine.check(bind_cpus=True, backend_options=json.dumps(options)).spec
    options["additional_config"]["enable_cpu_binding"] = False
    assert spec.bind_cpus
    assert json.loads(spec.backend_options) == options
    assert not machine.check(backend="torch").spec.backend_options


@pytest.mark.parametrize(
    ("binder", "environment", "options"),
    [
        ("vllm-ascend", {}, '{"additional_config": {"enable_cpu_binding": true}}'),
        ("torch_npu", {"CPU_AFFINITY_CONF": "2"}, ""),
    ],
)
def test_stepring_leaves_binding_to_whoever_was_asked(machine, binder, environment, options):
    os.environ.update(environment)
    findings = machine.check(bind_cpus=True, backend_options=options)
    assert not findings.spec.bind_cpus
    assert binder in findings.notes[0]


def test_importing_loads_no_torch():
    code = "import sys, workers.platform.ascend, workers.platform.affinity"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
