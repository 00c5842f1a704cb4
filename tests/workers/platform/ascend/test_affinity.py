import ctypes
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepring.v1.worker_pb2 import Spec
from workers.placement import Placement
from workers.platform import affinity

# Two NUMA nodes of four cores. Hardware threads n and n + 8 are one core.
EVERY_CPU = set(range(16))
NEAR = {"C1": "4-7,12-15", "C2": "4-7,12-15", "01": "0-3,8-11", "02": "0-3,8-11"}
NPU_SMI_HEAD = """\
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                      | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
"""
NPU_SMI_ROW = """\
| {:<2}  910B3               | OK            | 93.6        40                0    / 0             |
| 0                         | 0000:{}:00.0  | 0           0    / 0          3161 / 65536         |
"""


@pytest.fixture
def host(machine, monkeypatch):
    monkeypatch.setattr(affinity, "SYS", machine.root / "sys")
    for cpu in EVERY_CPU:
        folder, core = f"sys/devices/system/cpu/cpu{cpu}", cpu % 8
        machine.write(f"{folder}/topology/thread_siblings_list", f"{core},{core + 8}\n")
        machine.write(f"{folder}/node{core // 4}")
    for bus, cpus in NEAR.items():
        machine.write(f"sys/bus/pci/devices/0000:{bus.lower()}:00.0/local_cpulist", f"{cpus}\n")
    table = NPU_SMI_HEAD + "".join(map(NPU_SMI_ROW.format, (2, 3, 10, 11), NEAR))
    machine.write("bin/npu-smi", f"#!/bin/sh\necho '{table}'").chmod(0o755)
    return machine


def plan(device, device_ids, allowed=EVERY_CPU):
    spec, size = Spec(device=device, device_ids=device_ids), len(device_ids)
    places = [Placement(rank, size, rank, size, id_) for rank, id_ in enumerate(device_ids)]
    return [set(affinity.choose_cores(spec, place, allowed)) for place in places]


def test_npus_on_one_node_split_its_cores(host):
    assert plan("npu", [0, 2, 1]) == [{4, 12, 5, 13}, {0, 1, 2, 3, 8, 9, 10, 11}, {6, 14, 7, 15}]


def test_visible_devices_and_the_cpuset_count(host):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,3"
    assert plan("npu", [1, 0], allowed={2, 3, 4}) == [{2, 3}, {4}]


def test_gpus_are_found_through_the_cuda_driver(host, monkeypatch):
    class Driver:
        def cuInit(self, flags):
            return 0

        def cuDeviceGet(self, device, ordinal):
            device._obj.value = ordinal
            return 0

        def cuDeviceGetPCIBusId(self, buffer, size, device):
            buffer.value = [b"0000:01:00.0", b"0000:C1:00.0"][device.value]
            return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda name: Driver())
    assert plan("cuda", [1, 0], allowed={0, 4}) == [{4}, {0}]


def test_cpu_workers_get_whole_nodes_and_whole_cores(host):
    assert plan("cpu", [0, 1]) == [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]
    assert plan("cpu", range(8)) == [{core, core + 8} for core in range(8)]


@settings(derandomize=True)
@given(st.integers(1, 200), st.integers(1, 16))
def test_shares_are_even_and_overlap_only_when_they_must(size, count):
    cores = list(range(size))
    shares = [affinity.share(cores, index, count) for index in range(count)]
    taken = [core for share in shares for core in share]
    assert set(taken) == set(cores)
    assert len(taken) == max(size, count)
    assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("bin/npu-smi", "#!/bin/sh\nexit 9", "exit status 9"),
        ("bin/npu-smi", "#!/bin/sh\necho NA", "0 PCI addresses for 4 NPUs"),
        ("sys/bus/pci/devices/0000:c1:00.0/local_cpulist", "99999\n", "no core near npu 0"),
    ],
)
def test_failing_to_bind_is_a_warning(host, capsys, file, text, cause):
    host.write(file, text)
    before = os.sched_getaffinity(0)
    affinity.bind(Spec(device="npu", device_ids=[0], bind_cpus=True), Placement(0, 1, 0, 1, 0))
    assert cause in capsys.readouterr().err
    assert os.sched_getaffinity(0) == before


BIND_FROM_ANOTHER_THREAD = """
import os, sys, threading
from stepring.v1.worker_pb2 import Spec
from workers.platform import affinity
from workers.placement import Placement
rank, size, wanted = map(int, sys.argv[1:])
place = Placement(rank, size, rank, size, rank)
thread = threading.Thread(target=affinity.bind, args=(Spec(device="cpu", bind_cpus=wanted), place))
thread.start()
thread.join()
print(*os.sched_getaffinity(0))
"""


def bound_cores(*rank_size_wanted):
    command = [sys.executable, "-c", BIND_FROM_ANOTHER_THREAD, *map(str, rank_size_wanted)]
    return set(map(int, subprocess.check_output(command).split()))


def test_real_processes_are_bound_with_all_their_threads():
    allowed = os.sched_getaffinity(0)
    first, second = bound_cores(0, 2, 1), bound_cores(1, 2, 1)
    assert first | second == allowed
    assert first.isdisjoint(second) or len(allowed) == 1
    assert bound_cores(0, 1, 1) == bound_cores(0, 2, 0) == allowed
